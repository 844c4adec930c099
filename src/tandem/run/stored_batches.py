"""The form in which a checkpoint holds the batches that were sampled ahead of their step.

Only the turns and the rewards are stored. Advantages and other models' log-probabilities follow from those.
"""

from typing import Any

from tandem.types import Batch, Episode, Group, Prompt, Tokens, Turn, turns_of

Stored = dict[str, Any]  # only `columns` and `extras` may have values that JSON lacks
NOT_STORED = ("rows", "environment")


def store_batch(batch: Batch) -> Stored:
    """Turn a batch into dicts and lists."""
    groups = [{"prompt": vars(group.prompt), "samples": list(map(_store, group.samples))} for group in batch.groups]
    return vars(batch) | {"groups": groups}


def load_batch(stored: Stored) -> Batch:
    """Rebuild what `store_batch` was given."""
    groups = [Group(Prompt(**group["prompt"]), list(map(_load, group["samples"]))) for group in stored["groups"]]
    return Batch(groups, stored["metrics"], stored["position"], stored["epoch"])


def _store(episode: Episode) -> Stored:
    numbers = {turn: number for number, turn in enumerate(episode.turns)}
    turns = []
    for turn in episode.turns:
        known = len(turn.parent.whole) if turn.parent else 0
        turns.append(vars(turn) | {"context": turn.context.ids[known:], "parent": turn.parent and numbers[turn.parent]})
    fields = {name: value for name, value in vars(episode).items() if name not in NOT_STORED}
    return fields | {"prompt": vars(episode.prompt), "turns": turns}


def _load(stored: Stored) -> Episode:
    turns: list[Turn] = []
    for fields in stored["turns"]:
        parent = None if fields["parent"] is None else turns[fields["parent"]]
        known = parent.whole if parent else Tokens([])
        turns.append(Turn(**fields | {"context": known.followed_by(fields["context"]), "parent": parent}))
    rebuilt: Stored = {"prompt": Prompt(**stored["prompt"]), "turns": turns}
    return Episode(**stored | rebuilt)


def batch_from_format_1(stored: Stored) -> Stored:
    """Convert a batch of format 1, which held an episode as one sequence of tokens and the forks from it."""

    def prompt_of(fields: Stored) -> Prompt:
        return Prompt(**{"where" if name == "source" else name: value for name, value in fields.items()})

    def episode(sample: Stored, group_prompt: Stored) -> Episode:
        trajectory = sample.get("trajectory") or {}
        prompt = prompt_of(trajectory.get("prompt") or group_prompt)
        forks = trajectory.get("forks", [])
        turns: list[Turn] = []
        for each in [sample, *reversed(forks)] if sample["ids"] else []:
            start = Tokens(each["trajectory"]["prompt"]["ids"] if trajectory else prompt.ids)
            turns += turns_of(start, each["ids"], each["logprobs"], each["finish_reason"], each["weight_version"])
        if turns:
            turns[0].entropy = sample["entropy"]
        kept = ("finish_reason", "text", "messages", "starts_in_thinking", "rewards", "reward", "extras")
        return Episode(
            prompt,
            turns,
            spans=[each["trajectory"]["spans"] for each in [sample, *forks]] if trajectory else None,
            failure=trajectory.get("failure"),
            skipped=trajectory.get("failure"),
            **{name: sample[name] for name in kept if name in sample},
        )

    groups = [
        {
            "prompt": vars(prompt_of(group["prompt"])),
            "samples": [_store(episode(sample, group["prompt"])) for sample in group["samples"]],
        }
        for group in stored["groups"]
    ]
    return stored | {"groups": groups}
