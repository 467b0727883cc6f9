import json

import pytest
import torch

from runtime.common.errors import UserError
from train.engine.run_directory import STATE_VERSION, RunDirectory
from train.recipe import load_recipe


@pytest.mark.parametrize("key", ["init", "teacher"])
def test_run_stored_with_checkpoint_name_shipped_resumes_only_with_edge(tmp_path, key):
    run_directory = RunDirectory(tmp_path, load_recipe("edge", [f"{key}=edge"]))
    stored_recipe = json.dumps(run_directory.recipe_values | {key: "shipped"})
    state = {"version": STATE_VERSION, "recipe": stored_recipe, "data": "digest", "trainer": {"step": 3}}
    torch.save(state, run_directory.state_path)
    assert run_directory.load_state("digest") == {"step": 3}
    with pytest.raises(UserError, match=f"{key}=edge, not large"):
        RunDirectory(tmp_path, load_recipe("edge", [f"{key}=large"])).load_state("digest")
