"""A step's size, as the summary, `inspect`, the report and the prediction give it."""

from shardwright.backends.runtime.errors import counted


def tokens_in_sample(task: str, seq_len: int) -> int:
    """A sample of the user's own tensors counts as one."""
    return 1 if task == "custom" else seq_len


def describe_samples(task: str, samples: int, seq_len: int, form: str = "{} x {}") -> str:
    if task == "custom":
        return counted(samples, "sample")
    return f"{form.format(samples, seq_len)} tokens"
