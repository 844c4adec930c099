"""The data, reward and settings that the tests of the TRL entry share."""

ROWS = [{"prompt": f"{number} + {number**3} ="} for number in range(7)]
SMALL_RUN = {
    "per_device_train_batch_size": 4,
    "num_generations": 2,
    "max_completion_length": 4,
    "max_steps": 2,
    "learning_rate": 1e-3,
    "logging_steps": 1,
}


def spread(completion_ids, **kwargs):
    """Depends on the tokens alone, and differs between almost any two samples."""
    return [sum(ids) % 17 / 8 for ids in completion_ids]
