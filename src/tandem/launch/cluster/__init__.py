"""One run on several machines, each of which runs the same `tandem train`.

Start at `node`. `membership` says which node this is. Node 0 is the `head`, which also runs the loop. Each other node
is a `member`, and starts trainer ranks or `servers` as the head tells it.
"""
