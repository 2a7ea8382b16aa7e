"""Images within prompts, sounds, and image models of other architectures."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import headwise as hw
from headwise_models import AnswerExplanation, Explanation, ImageClassifier, ImageEmbedder, PromptError, load
from models.checkpoints.random_models import perturb
from support import relative_error, run_command
from tiny_models import LLAMA_SIZES, save_byte_tokenizer

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 32, "patch_size": 4}
_TEXT = LLAMA_SIZES | {"vocab_size": 1500, "max_position_embeddings": 2000, "head_dim": 4, "pad_token_id": 0}
_GREY = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # so that a grey pixel is near 0, and has little relevance
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
    "{% endfor %};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
RNG = np.random.default_rng(0)
PHOTO = Image.fromarray(RNG.integers(256, size=(40, 60, 3), dtype=np.uint8))


def byte_tokenizer(folder, **special):
    save_byte_tokenizer(folder)
    return transformers.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"), pad_token="!", **special)


def vision_language(kind, folder):
    """Llava crops, Idefics3 cuts tiles, and PaliGemma reads its prompt both ways."""
    tokenizer, square = byte_tokenizer(folder, bos_token="<s>", eos_token="</s>"), {"height": 32, "width": 32}
    tokenizer.add_tokens([f"<row_{i}_col_{j}>" for i in range(1, 7) for j in range(1, 7)] + ["<image>"], True)
    if kind == "Llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square, **_GREY)
        more = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor, own = transformers.LlavaProcessor(images, tokenizer, chat_template=_TEMPLATE, **more), {}
    elif kind == "Idefics3":
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        images, own = transformers.Idefics3ImageProcessorPil(**sizes, **_GREY), {"scale_factor": 4}
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_TEMPLATE)
    else:
        images, own = transformers.SiglipImageProcessorPil(size=square, **_GREY), {"projection_dim": 24}
        images.image_seq_length = 64
        processor = transformers.PaliGemmaProcessor(images, tokenizer)
    own["image_token_id" if kind == "Idefics3" else "image_token_index"] = tokenizer.convert_tokens_to_ids("<image>")
    config = getattr(transformers, f"{kind}Config")(text_config=dict(_TEXT), vision_config=dict(_VISION), **own)
    torch.manual_seed(0)
    peer = perturb(getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval())
    peer.save_pretrained(folder)
    processor.save_pretrained(folder)
    return peer, processor


@pytest.fixture(scope="module", params=["Llava", "Idefics3", "PaliGemma"])
def seeing(request, tmp_path_factory):
    peer, processor = vision_language(request.param, folder := tmp_path_factory.mktemp("seeing"))
    return load(folder), peer, processor


def test_an_answer_has_the_probabilities_that_transformers_generates_it_with(seeing):
    model, peer, processor = seeing
    text = "user:<image>What?;assistant:" if processor.chat_template else "<image>What?"
    inputs = processor(text=text, images=[PHOTO], return_tensors="pt")
    inputs.pop("labels", None)
    made = peer.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    e = model.explain_answer("What?", image=PHOTO, max_new_tokens=3)
    assert e.token_ids + e.answer_ids[-1:] == made.sequences[0].tolist()
    assert relative_error(e.probabilities, torch.cat(made.logits).softmax(-1).amax(-1)) < 1e-4
    assert e.account.image == pytest.approx(e.image_relevance.sum(), rel=1e-4)
    again = model.explain_answer("What?", e.answer_ids, image=np.asarray(PHOTO), recompute=True)
    assert relative_error(again.image_relevance, e.image_relevance) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_the_map_lies_where_the_image_is_not_grey(seeing, seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(150, 300, 2)
    side, pixels = min(height, width), np.full((height, width, 3), 128, np.uint8)
    y, x = (rng.integers(side - 20) + (size - side) // 2 for size in (height, width))
    pixels[y : y + 20, x : x + 20] = 255
    weights = np.abs(seeing[0].explain("Where?", image=pixels).image_relevance)
    peak, cell = np.unravel_index(weights.argmax(), weights.shape), np.divide((height, width), weights.shape)
    assert (np.abs((np.add(peak, 0.5)) * cell - (y + 10, x + 10)) <= 10 + cell / 2).all()


def test_two_images_in_messages_get_a_map_each_and_are_stored(tmp_path):
    vision_language("Llava", tmp_path)
    model, grey = load(tmp_path), Image.new("RGB", (50, 50), (128, 128, 128))
    parts = [{"type": "image", "image": grey}, {"type": "text", "text": "or"}, {"type": "image", "image": PHOTO}]
    e = model.explain([{"role": "user", "content": parts}])
    assert np.abs(e.media[0].relevance).max() < 0.1 * np.abs(e.media[1].relevance).max()
    assert np.allclose(
        Explanation.from_dict(json.loads(json.dumps(e.to_dict()))).media[1].relevance, e.media[1].relevance
    )
    with pytest.raises(PromptError, match="an image that is here"):
        model.explain([{"role": "user", "content": [{"type": "image", "url": "photo.png"}]}])
    assert model.explain("no image").media == []


@pytest.fixture(scope="module")
def hearing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hearing")
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=256, d_model=8, max_source_positions=100, begin_suppress_tokens=None, **sizes, **ids
    )
    torch.manual_seed(0)
    peer = perturb(transformers.WhisperForConditionalGeneration(config).eval())
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    return load(peer, tokenizer=transformers.WhisperProcessor(extractor, byte_tokenizer(folder))), peer, extractor


def test_a_transcript_is_traced_to_frames_whatever_form_the_sound_has(hearing, tmp_path):
    model, peer, extractor = hearing

    def tone(rate):
        seconds = np.arange(int(1.5 * rate)) / rate
        return (0.5 * np.sin(2000 * seconds**2) * np.sin(np.pi * seconds / 1.5) ** 2).astype(np.float32)

    e = model.explain_answer(audio=(tone(16000), 16000), answer=[7, 8])
    features = extractor(tone(16000), sampling_rate=16000, return_tensors="pt")
    expected = peer(**features, decoder_input_ids=torch.tensor([[1, 7]])).logits[0].softmax(-1)[[0, 1], [7, 8]]
    assert relative_error(e.probabilities, expected.detach()) < 1e-4
    assert e.audio_relevance.shape == (150,)
    soundfile.write(tmp_path / "stereo.flac", np.stack([tone(44100)] * 2, 1), 44100, "PCM_24")
    for given in (tmp_path / "stereo.flac", {"array": (tone(16000) * 2**31).astype(np.int32), "sampling_rate": 16000}):
        assert (
            relative_error(model.explain_answer(audio=given, answer=[7, 8]).audio_relevance, e.audio_relevance) < 1e-2
        )


def test_a_sound_that_cannot_be_heard_whole_is_refused(hearing, tmp_path):
    model = hearing[0]
    (tmp_path / "notes.wav").write_text("no sound")
    with pytest.raises(PromptError, match=r"3\.00 seconds long.*up to 2"):
        model.generate(audio=(np.zeros(24000), 8000))
    with pytest.raises(PromptError, match="must lie from -1 to 1"):
        model.generate(audio=(np.full(8000, 9000.0), 8000))
    with pytest.raises(PromptError, match="samples with their rate"):
        model.generate(audio=np.zeros(8000))
    with pytest.raises(hw.FormatError, match="is not a sound"):
        model.generate(audio=tmp_path / "notes.wav")
    with pytest.raises(PromptError, match="audio alone"):
        model.generate("text", audio=(np.zeros(8000), 8000))


@pytest.mark.parametrize("kind", ["ResNetForImageClassification", "ConvNextForImageClassification", "Dinov2Model"])
def test_image_models_of_other_architectures(kind, tmp_path):
    build, stages = getattr(transformers, kind), {"hidden_sizes": [8, 8], "depths": [1, 1]}
    sizes = {"Res": stages | {"embedding_size": 8}, "Con": stages | {"num_stages": 2}}.get(kind[:3], _VISION)
    torch.manual_seed(0)
    (peer := perturb(build(build.config_class(**sizes)).eval())).save_pretrained(tmp_path)
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path)
    model, other = load(tmp_path), PHOTO.rotate(90)
    with torch.no_grad():
        outputs = peer(**processor([PHOTO, other], return_tensors="pt"))
    if isinstance(model, ImageEmbedder):
        e = model.explain(PHOTO, pair=other)
        assert e.score == pytest.approx(torch.cosine_similarity(*outputs.pooler_output, 0).item(), rel=1e-4)
    else:
        assert isinstance(model, ImageClassifier)
        e = model.explain(PHOTO, score="logit")
        assert e.score == pytest.approx(outputs.logits[0].max().item(), rel=1e-4)
    whole = e.image_relevance  # the crop leaves out a sixth on each side
    assert whole.shape[1] / whole.shape[0] == 1.5
    assert not whole[:, [0, -1]].any()
    assert whole.sum() == pytest.approx(e.account.tokens, rel=1e-4)


def test_the_commands_take_an_image_and_a_sound(hearing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("photo.png")
    soundfile.write("noise.wav", RNG.normal(size=8000) / 9, 8000)
    (tmp_path / "sees").mkdir()
    vision_language("Llava", tmp_path / "sees")
    hearing[1].save_pretrained("hears")
    transformers.WhisperProcessor(hearing[2], byte_tokenizer(tmp_path)).save_pretrained("hears")
    for folder, text, media in (("sees", ["What?"], {"image": "photo.png"}), ("hears", [], {"audio": "noise.wav"})):
        ((kind, file),), model = media.items(), load(folder)
        said = json.loads(
            run_command("generate", folder, *text, f"--{kind}", file, "--max-new-tokens", 3, "--json").stdout
        )
        assert said["token_ids"] == model.generate(*text or [None], 3, **media).token_ids
        command = ["explain", folder, *text, f"--{kind}", file, "--generate", 3, "--html", "a.html", "--png", "a.png"]
        e = AnswerExplanation.from_dict(json.loads(run_command(*command, "--json").stdout))
        assert np.allclose(
            e.media[0].relevance, model.explain_answer(*text, max_new_tokens=3, **media).media[0].relevance, atol=1e-5
        )
        assert "data:image/" in (tmp_path / "a.html").read_text()
        assert run_command(*command).exit_code == 0
    assert "reads no audio" in run_command("generate", "sees", "--audio", "noise.wav").stderr
