import joblib
import numpy as np
from omegaconf import OmegaConf
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import archiver
from tests.helpers import ROOT

WITH_SKLEARN = {"env": {"PYTHONPATH": str(ROOT)}}


def tree():
    return DecisionTreeClassifier().fit(np.eye(2), [3, 4])


def test_info_and_errors_name_the_profile_without_its_library(cli):
    archiver.dump(tree(), "a")
    joblib.dump(tree(), "c")
    archiver.dump([FunctionTransformer(np.log1p), OmegaConf.create({"a": 1})], "b")

    facts = cli.json("info", "a")

    assert facts["profiles"] == {"sklearn": facts["untrusted"]}
    assert "--trust-profile sklearn covers all of these names" in cli("info", "a").stdout
    assert "--trust-profile sklearn covers all of these names" in cli.error("import", "c", "d")
    both = cli("info", "b").stdout
    assert "sklearn covers 1 of" in both and "omegaconf covers" in both
    assert "scikit-learn" in cli.error("import", "c", "d", "--trust-profile", "sklearn")


def test_a_profile_is_named_by_its_own_flag(cli):
    archiver.dump(1, "a")

    assert "Use omegaconf or sklearn" in cli.error("show", "a", "--trust-profile", "torch")
    assert "pass --trust-profile sklearn" in cli.error("show", "a", "--trust", "sklearn")


def test_import_takes_a_profile(cli):
    joblib.dump(tree(), "model.joblib")

    cli("import", "model.joblib", "a", "--trust-profile", "sklearn", **WITH_SKLEARN)

    model = archiver.load("a", trusted=[archiver.profiles.sklearn])
    assert model.predict(np.eye(2)).tolist() == [3, 4]


def test_show_takes_a_profile_and_resolves_nothing(cli):
    archiver.dump({"config": OmegaConf.create({"path": "${oc.env:PATH}"})}, "a")

    shown = cli("show", "a", "config", "--trust-profile", "omegaconf").stdout

    assert shown == "{'path': '${oc.env:PATH}'}\n"


def test_every_command_that_takes_trust_takes_a_profile():
    lines = (ROOT / "tests/release/public_api.txt").read_text().splitlines()
    commands = [line.partition(" --trust ")[0] for line in lines if " --trust " in line]

    assert commands and all(f"{each} --trust-profile VALUE..." in lines for each in commands)
