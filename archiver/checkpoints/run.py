"""`Run`: the folder, options and ranks of one `Checkpoints`, which its saves and loads share."""

from __future__ import annotations

from dataclasses import dataclass, field

from archiver.checkpoints.ranks import Ranks
from archiver.checkpoints.retention import Policy
from archiver.checkpoints.steps import StepFolder, checked_step, step_name
from archiver.checkpoints.turns import Turns
from archiver.container.encryption.envelope import Keys
from archiver.pickling.save.options import DumpOptions


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    root: str
    """The folder's path, in a form that `archiver.load` does not expand again."""
    folder: StepFolder
    policies: list[Policy]
    options: DumpOptions
    keys: Keys | None
    """The private keys of `decrypt_with`."""
    ranks: Ranks
    is_collective: bool
    """Whether there is a process group, even one of a single rank."""
    turns: Turns = field(default_factory=Turns)

    @property
    def url(self) -> str:
        return self.folder.root.url

    def path(self, step: int) -> str:
        return f"{self.root}/{step_name(checked_step(step))}"
