"""What a router's softmax does not pass on is counted under `softmax`."""

import pytest

from headwise import LRPConfig
from headwise_models import load
from tiny_models import save_tiny

SIZES = {"num_key_value_heads": 6, "kv_lora_rank": 8, "q_lora_rank": None, "qk_nope_head_dim": 4, "v_head_dim": 4}
SIZES |= {"qk_rope_head_dim": 4, "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"exact": LRPConfig(epsilon=1e-14)}])
def test_a_model_without_biases_has_none_in_its_account(tmp_path, options):
    save_tiny("DeepseekV2", tmp_path, **SIZES)
    for explanation in load(tmp_path, dtype="float64").explain_batch(["some text", "more"], **options):
        assert abs(explanation.account.biases) < 1e-7 < abs(explanation.account.softmax)
