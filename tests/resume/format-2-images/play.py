async def look(episode):
    import PIL.Image

    first = await episode.chat(episode.messages, max_tokens=4)
    episode.reward(float(len(set(first["content"]))))
    shown = [{"type": "image", "image": PIL.Image.new("RGB", (32, 32), "red")}, {"type": "text", "text": "and now?"}]
    await episode.chat([*episode.messages, first, {"role": "user", "content": shown}], max_tokens=4)


def checksum(completions, log_extra, **kwargs):
    log_extra("last", [chat[-1]["content"] for chat in completions])
    return [float(sum(chat[-1]["content"].encode()) % 5) for chat in completions]
