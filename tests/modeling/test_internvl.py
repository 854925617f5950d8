"""A native model's weights are written in the original layout, and must come back the same."""

import io
import json

import pytest
import sentencepiece
import torch
from safetensors.torch import save_file
from transformers import InternVLConfig, InternVLForConditionalGeneration

from hf_bis import InputError, ProcessRewardModel
from tests.samples import flat, picture

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 56,
}
PIECES = 330


def original_weights(native):
    state = native.state_dict()

    def take(prefix, pairs):
        return {
            old + end: state[prefix + new + end]
            for old, new in pairs
            for end in (".weight", ".bias")
            if prefix + new + end in state
        }

    tower, text = "model.vision_tower.", "model.language_model."
    block, layer = f"{tower}encoder.layer.0.", f"{text}layers.0."
    vision = take(block, [("attn.proj", "attention.projection_layer"), ("mlp.fc1", "mlp.fc1"), ("mlp.fc2", "mlp.fc2")])
    vision |= take(block, [("norm1", "layernorm_before"), ("norm2", "layernorm_after")])
    vision |= {f"ls{n}": state[f"{block}lambda_{n}"] for n in (1, 2)}
    vision |= {
        f"attn.qkv.{end}": torch.cat([state[f"{block}attention.{x}_proj.{end}"] for x in "qkv"])
        for end in ("weight", "bias")
    }
    language = take(layer, [("attention.wo", "self_attn.o_proj"), ("attention_norm", "input_layernorm")])
    language |= take(layer, [("feed_forward.w1", "mlp.gate_proj"), ("feed_forward.w3", "mlp.up_proj")])
    language |= take(layer, [("feed_forward.w2", "mlp.down_proj"), ("ffn_norm", "post_attention_layernorm")])
    q, k, v = (state[f"{layer}self_attn.{x}_proj.weight"] for x in "qkv")
    language["attention.wqkv.weight"] = torch.cat([q[:16], k[:8], v[:8], q[16:], k[8:], v[8:]])
    return (
        {f"vision_model.encoder.layers.0.{name}": tensor for name, tensor in vision.items()}
        | {f"language_model.model.layers.0.{name}": tensor for name, tensor in language.items()}
        | take(f"{tower}embeddings.", [("vision_model.embeddings.patch_embedding", "patch_embeddings.projection")])
        | {"vision_model.embeddings.class_embedding": state[f"{tower}embeddings.cls_token"]}
        | {"vision_model.embeddings.position_embedding": state[f"{tower}embeddings.position_embeddings"]}
        | take(
            "model.multi_modal_projector.", [("mlp1.0", "layer_norm"), ("mlp1.1", "linear_1"), ("mlp1.3", "linear_2")]
        )
        | take(text, [("language_model.model.tok_embeddings", "embed_tokens"), ("language_model.model.norm", "norm")])
        | take("", [("language_model.output", "lm_head")])
    )


def write_original(folder, trained_by_the_authors, lines=(), pieces=PIECES):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["Yes", "No", "Question: the process shows the answer is three"] * 50 + [*lines]),
        model_writer=model, vocab_size=pieces, model_type="bpe", byte_fallback=True, add_dummy_prefix=False,
        normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
        user_defined_symbols=["[UNUSED_1]", "[UNUSED_2]", "▁▁▁▁", "[1]"],
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = ["<img>", "</img>", "<IMG_CONTEXT>", "<quad>", *["<prm>"] * trained_by_the_authors]
    tokens = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "<|im_end|>", 4: "<|im_start|>", **dict(enumerate(added, pieces))}
    decoder = {index: {"content": token, "special": True} for index, token in tokens.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": decoder}))
    text = TEXT | {"vocab_size": pieces + len(added), "max_position_embeddings": 4096}
    config = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "trap.Config", "AutoModel": "trap.Model"},
        "ps_version": "v2",
        "dynamic_image_size": True,
        "max_dynamic_patch": 2,
        "llm_config": text
        | {
            "architectures": ["InternLM2ForCausalLM"],
            "bias": False,
            "rope_scaling": {"type": "dynamic", "factor": 2.0},
        },
        "vision_config": VISION
        | {"patch_size": 14, "qkv_bias": True, "qk_normalization": False, "norm_type": "layer_norm"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "trap.py").write_text("raise SystemExit('remote code ran')")
    native = InternVLForConditionalGeneration(
        InternVLConfig(
            text_config=text | {"model_type": "llama"},
            vision_config=VISION | {"attention_bias": True},
            tie_word_embeddings=False,
        )
    )
    torch.manual_seed(0)
    for name, parameter in native.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in name and "weight" in name, std=0.2)
    save_file(original_weights(native), folder / "model.safetensors")
    return native


def test_the_published_layout_converts_and_then_saves_natively(tmp_path):
    expected = write_original(tmp_path, trained_by_the_authors=False).state_dict()
    with pytest.raises(InputError, match="from_backbone"):
        ProcessRewardModel.from_pretrained(tmp_path)
    model = ProcessRewardModel.from_backbone(tmp_path, dtype="float32")
    state = model.backbone.state_dict()
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[name][: len(tensor)], tensor) for name, tensor in expected.items())
    scores = model.score("three?", [["the answer <img>", "is"]], images=[picture()])
    for lora in (False, True):
        (model.add_lora(2) if lora else model).save_pretrained(tmp_path / "saved")
        loaded = ProcessRewardModel.from_pretrained(tmp_path / "saved", dtype="float32")
        assert flat(loaded.score("three?", [["the answer <img>", "is"]], images=[picture()])) == pytest.approx(
            flat(scores), abs=1e-5
        )


def test_a_checkpoint_of_the_authors_code_keeps_their_prompt(tmp_path):
    write_original(tmp_path, trained_by_the_authors=True)
    model = ProcessRewardModel.from_pretrained(tmp_path)
    assert model.settings.marker_id == PIECES + 4
    (rollout,) = model.prompt_format.encode("three?", [["the answer", "is"]], [picture(0, (56, 56))]).rollouts
    text = model.processor.tokenizer.decode(rollout.ids)
    assert text.startswith("<s><|im_start|>system\n")
    assert text.endswith(
        "<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"
        f"<img>{'<IMG_CONTEXT>' * 4}</img>\nQuestion: three?\nProcess: the answer<prm>\n\nis<prm>"
    )
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert rollout.ids[rollout.markers[0] + 1 : -1].tolist() == pieces.encode("\n\nis")
