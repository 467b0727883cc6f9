import argparse
import json
from contextlib import nullcontext

import pytest
import torch

from runtime.common.errors import UserError
from train.data.augmentations import AugmentationConfig
from train.data.label_options import LabelOptions, add_label_arguments, create_label_overrides
from train.engine.run_directory import RunDirectory
from train.recipe import RECIPE_DIRECTORY, load_recipe

SHIPPED_RECIPE_NAMES = sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml") if not path.stem.startswith("site"))


@pytest.mark.parametrize("name", SHIPPED_RECIPE_NAMES)
def test_shipped_recipes_list_datasets_and_exclude_held_out_cameras(name):
    sets = load_recipe(name).data.sets
    assert sets and not {"brt", "classrooms"} & {config.of or name for name, config in sets.items() if config.weight}


def test_file_overrides_base_and_command_line_overrides_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: edge\ndata: {batch: 8, sets: {hall: {weight: 2}}}\nsteps: 5\n")
    recipe = load_recipe(tmp_path / "mine.yaml", ["steps=7", "optimiser.rate=1e-5", "data.sets.hall.zoom=[1, 3]"])
    assert (recipe.steps, recipe.data.batch, recipe.data.paste, recipe.optimiser.rate) == (7, 8, 0.1, 1e-5)
    assert {name: (config.weight, config.zoom) for name, config in recipe.data.sets.items()} == {"hall": (2, (1, 3))}


def test_variant_applies_its_differences_from_common_base():
    recipe, small = load_recipe("paper_rgbt", ["data.batch=2"], "paper_small"), load_recipe("paper_small")
    assert (list(recipe.data.sets), recipe.data.batch) == (["RGBT-CC"], 2)
    assert recipe.network == small.network != load_recipe("paper").network
    assert load_recipe("paper", variant="paper_small") == small
    with pytest.raises(UserError, match="no base in common"):
        load_recipe("edge_b", variant="paper_small")


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("optimizer.rate=1", "did you mean 'optimiser'"),
        ("data.sets.B.zom=[1, 2]", "did you mean 'zoom'"),
        ("data.zoom=[2, 1]", "lower bound first"),
        ("data.crop_px=100", "multiple of 32"),
        ("camera.fog=2", "less than or equal to 1"),
        ("steps", "write key=value"),
        ("freeze=[encoder", "not valid YAML"),
        ("network.transformer=resnet18", "expected one of vit_small"),
        ("network={preset: large, tuned_blocks: 13}", "tuned_blocks is 13; expected at most 12"),
        ("method=mpcount", "method=mpcount cannot train network.preset=edge"),
        ("data.sets.B.distil=1", "teacher is unset"),
    ],
)
def test_invalid_override_is_rejected(override, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_recipe("edge", [override])


def test_unknown_recipe_name_and_cyclic_base_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"edge, .*paper"):
        load_recipe("egde")
    (tmp_path / "loop.yaml").write_text("base: loop.yaml")
    with pytest.raises(UserError, match="its own base"):
        load_recipe(tmp_path / "loop.yaml")


def test_saved_recipe_distinguishes_disabled_from_inherited_augmentations(tmp_path):
    RunDirectory(tmp_path, load_recipe("edge", ["data.sets={A: {camera: {fog: 0}}}"])).write_recipe()
    assert load_recipe(tmp_path / "recipe.yaml").data.sets["A"].camera_overrides == {"fog": 0}


@pytest.mark.parametrize(("camera", "is_resumable"), [("{grey: 0.5}", True), ("{grey: 0.5, fog: 1}", False)])
def test_run_whose_stored_camera_lists_inherited_zeros_resumes(tmp_path, camera, is_resumable):
    run = RunDirectory(tmp_path, load_recipe("edge", [f"data.sets={{A: {{camera: {camera}}}}}"]))
    stored = json.loads(json.dumps(run.recipe_values))
    stored["data"]["sets"]["A"]["camera"] = AugmentationConfig(grey=0.5).model_dump()
    torch.save({"version": 1, "recipe": json.dumps(stored), "data": "digest", "trainer": {"step": 3}}, run.state_path)
    with nullcontext() if is_resumable else pytest.raises(UserError, match=r"camera\.fog"):
        assert run.load_state("digest") == {"step": 3}


def test_label_arguments_reach_recipe_and_are_overridden_per_dataset():
    parser = argparse.ArgumentParser()
    add_label_arguments(parser)
    overrides = create_label_overrides(parser.parse_args(["--label", "no", "--label", 'a: "b"', "--boxes", "body"]))
    data = load_recipe("edge", ["data.sets={A: {}, B: {label: head}}", *overrides]).data
    assert data.get_label_options("A") == LabelOptions(label=("no", 'a: "b"'), boxes="body")
    assert data.get_label_options("B") == LabelOptions(label=("head",), boxes="body")
    assert not {"label", "boxes"} & load_recipe("edge").model_dump()["data"].keys()
