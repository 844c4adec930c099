async def play(episode):
    messages = list(episode.messages)
    first = await episode.chat(messages, max_tokens=6)
    if episode.row["may_fail"] and sum(first["content"].encode()) % 4 == 1:
        raise ValueError("the agent cannot use this reply")
    if sum(first["content"].encode()) % 3 == 1:  # a rewritten history makes the episode fork
        first = {"role": "assistant", "content": "no"}
    second = await episode.chat([*messages, first, {"role": "user", "content": "sure?"}], max_tokens=6)
    return float(len(set(second["content"])))


def count_of_a(completions, **kwargs):
    return [float(sum(message["content"].count("a") for message in chat)) for chat in completions]
