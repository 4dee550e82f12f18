"""A local judge that sees, on the transformers engine, against plain forward passes."""

import base64
import io
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from pytest import approx

from rl_rewards import Judge, Pairwise, Rubric, Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.engines.transformers import pictures as runner
from tests.support import checkpoints
from tests.support.colocation import values
from tests.support.docs import runs_example
from tests.support.templates import assistant, call, tool
from tests.support.vision import LAYOUTS, TEMPLATE, PlainVision, chat_template, noise, tiny_vision_model

QUESTION = "Tell me about the sea and the sky in this picture, and then check the result step by step."
REPLIES = [
    "The sea.",
    "no",
    "First add the numbers. " * 9,
    "First add the numbers. " * 9 + "Yes",
    "sky " * 70,
]
A, B, WIDE = noise(1), noise(2), noise(3, (96, 24))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    built = {}

    def get(layout):
        if layout not in built:
            built[layout] = tiny_vision_model(tmp_path_factory.mktemp(layout), layout)
        return built[layout]

    return get


@pytest.fixture
def plain(models):
    return models("qwen2_5_vl")


def judge_of(plain, **settings):
    return Judge(plain.path, **{"template": TEMPLATE, "min_label_probability": 0, **settings})


def shown(pictures, reply="The sea."):
    return Sample(QUESTION, reply, info={"images": pictures})


def with_tool_pictures(*pictures, **info):
    results = [tool([{"type": "image", "image": picture}]) for picture in pictures]
    return Sample(
        QUESTION, [assistant(tool_calls=[call("look")]), *results, assistant("The sea.")], info=info
    )


def record_passes(judge):
    """Return a list that gains each forward pass's number of tokens, and whether it was given pixels."""
    passes = []

    def record(model, arguments, inputs):
        passes.append((inputs["input_ids"].numel(), "pixel_values" in inputs))

    judge.start()
    judge._engine_thread.engine.model.register_forward_pre_hook(record, with_kwargs=True)
    return passes


def as_file(picture, file_format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, file_format, **options)
    return buffer.getvalue()


def test_every_model_that_is_trusted_is_tested():
    assert set(runner.TESTED) <= set(LAYOUTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_equal_a_plain_forward_pass(models, layout):
    plain = models(layout)
    cases = [(reply, pictures) for reply in REPLIES for pictures in ([A], [B], [], [WIDE, A], [A, WIDE])]
    expected = [plain.expected(QUESTION, reply, pictures) for reply, pictures in cases]
    assert min(abs(x - y) for n, x in enumerate(expected[:5]) for y in expected[:n]) > 1e-4
    samples = [shown(pictures, reply) for reply, pictures in cases]
    with judge_of(plain) as judge:
        assert values(judge.score(samples)) == approx(expected, abs=1e-5)
        # These read the cache, each after a prompt that had other pictures.
        assert [judge.score([sample])[0].value for sample in samples[:5]] == approx(expected[:5], abs=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reasoning_equals_plain_generation(models, layout):
    plain = models(layout)
    replies = ["The sea.", "The sea and the sky.", "sky " * 20 + "sea"]
    expected = []
    for reply in replies:
        text = TEMPLATE.format(question=QUESTION, response=reply)
        inputs = plain.inputs(text, [WIDE])
        written = plain.model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)
        expected.append(written[0, -6:].tolist())

    with judge_of(plain, reasoning_tokens=6) as judge:
        judge.start()
        engine = judge._engine_thread.engine
        generate, found = engine.generate, []
        engine.generate = lambda prompts, count, _: (
            found.extend(generate(prompts, count, [])) or [[30] * 6] * 3
        )
        scores = judge.score([shown([WIDE], reply) for reply in replies])
    assert found == expected

    # The judge was cut off, so it is asked for its verdict in a second turn, which shows the picture too.
    reasoning = ("assistant", plain.processor.tokenizer.decode([30] * 6))
    request = ("user", "Give your final verdict now. Reply with only yes or no.")
    assert scores[-1].value == approx(plain.chance(plain.inputs(text, [WIDE], reasoning, request)), abs=1e-5)


@pytest.mark.parametrize("settings", [{}, {"cache_bytes": 0, "batch_tokens": 64}, {"colocate": True}])
def test_a_picture_is_computed_once_for_a_group(plain, settings):
    samples = [shown([picture.copy()], f"{n} sea") for n in range(8) for picture in (A, B)]
    with judge_of(plain, **settings) as judge:
        passes = record_passes(judge)
        scores = judge.score(samples)
    assert sum(has_pixels for _, has_pixels in passes) == 2
    assert scores[-1].value == approx(plain.expected(QUESTION, "7 sea", [B]), abs=1e-5)


def test_the_cache_keeps_pictures_between_calls_up_to_its_size(plain):
    for cache_bytes, computed in (("1MiB", 2), (0, 3)):
        with judge_of(plain, cache_bytes=cache_bytes) as judge:
            passes = record_passes(judge)
            for picture in (A, A, B, A):
                judge.score([shown([picture])])
        assert sum(has_pixels for _, has_pixels in passes) == computed


def test_a_rubric_reads_the_picture_once_and_each_reply_once(plain):
    criteria = ["sea", "sky", "numbers", "result"]
    replies = [f"{n} " + "First add the numbers. " * 30 for n in range(3)]
    samples = [Sample(QUESTION, reply, info={"image": A, "rubrics": criteria}) for reply in replies]
    judge = judge_of(plain)
    with Rubric(judge, template="{question} {response} Has it {criterion}?") as rubric:
        passes = record_passes(judge)
        scores = rubric.score(samples)
    inputs = [plain.inputs(f"{QUESTION} {replies[2].strip()} Has it {each}?", [A]) for each in criteria]
    assert values(scores[2].parts.values()) == approx([plain.chance(each) for each in inputs], abs=1e-5)
    assert sum(has_pixels for _, has_pixels in passes) == 1
    assert sum(tokens for tokens, _ in passes) < 4 * inputs[0]["input_ids"].numel()


def test_pairwise_sees_the_picture(plain):
    def wins(first, second):
        return plain.chance(plain.inputs(f"{first} or {second}? A or B", [A]), labels=("a", "b"))

    with Pairwise(judge_of(plain), template="{response_a} or {response_b}? A or B") as pairwise:
        sea, _ = pairwise.score([shown([A], "sea"), shown([A], "sky")])
    assert sea.value == approx((wins("sea", "sky") + 1 - wins("sky", "sea")) / 2, abs=1e-5)


def test_a_system_message_and_a_reply_of_several_steps(plain, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_STEP_TOKENS", 50)
    inputs = plain.inputs(
        TEMPLATE.format(question=QUESTION, response=REPLIES[4].strip()), [A], system="Be fair."
    )
    with judge_of(plain, system="Be fair.") as judge, pickle.loads(pickle.dumps(judge)) as copy:
        assert copy.score([shown([A], REPLIES[4])])[0].value == approx(plain.chance(inputs), abs=1e-5)


def test_running_out_of_memory_makes_batches_smaller(plain):
    def refuse_batches(model, arguments, inputs):
        if len(inputs["input_ids"]) > 1:
            raise torch.OutOfMemoryError

    with judge_of(plain) as judge:
        judge.start()
        judge._engine_thread.engine.model.register_forward_pre_hook(refuse_batches, with_kwargs=True)
        scores = judge.score([shown([A], reply) for reply in "abc"])
    assert values(scores) == approx([plain.expected(QUESTION, reply, [A]) for reply in "abc"], abs=1e-5)


def test_pictures_come_in_any_form(plain, tmp_path):
    data = as_file(A)
    path, encoded = tmp_path / "a.png", base64.b64encode(data).decode()
    path.write_bytes(data)
    exif = Image.Exif()
    exif[0x0112] = 3  # The picture is stored upside down.
    forms = [A, A.convert("RGBA"), data, encoded, f"data:image/png;base64,{encoded}", path, str(path)]
    forms += [path.as_uri(), {"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
    forms += [as_file(A, "WEBP", lossless=True), as_file(A.rotate(180), exif=exif)]
    samples = [Sample(QUESTION, "The sea.", info={"image": form}) for form in forms]
    blocks = [{"type": "image_url", "image_url": {"url": forms[4]}}, {"type": "text", "text": QUESTION}]
    samples.append(Sample([{"role": "user", "content": blocks}], "The sea."))
    with judge_of(plain) as judge:
        passes = record_passes(judge)
        scores = judge.score(samples)
    assert values(scores) == approx([plain.expected(QUESTION, "The sea.", [A])] * len(samples), abs=1e-5)
    assert sum(has_pixels for _, has_pixels in passes) == 1


def test_pictures_that_differ_share_nothing(plain, tmp_path):
    """Some of these have the same bytes, and differ only in their shape or in how the bytes are read."""
    one_pixel = A.copy()
    one_pixel.paste((0, 0, 0), (0, 0, 1, 1))
    pictures = [A, one_pixel, Image.frombytes("RGB", A.size[::-1], A.tobytes())]
    pictures += [
        Image.frombytes("HSV", A.size, A.tobytes()),
        Image.new("RGBA", A.size),
        Image.new("CMYK", A.size, 255),
    ]
    as_seen = [picture.convert("RGB") for picture in pictures]
    as_seen[4] = Image.new("RGB", A.size, "white")
    with judge_of(plain) as judge:
        passes = record_passes(judge)
        scores = judge.score([shown([picture]) for picture in pictures])
        assert values(scores) == approx(
            [plain.expected(QUESTION, "The sea.", [each]) for each in as_seen], abs=1e-5
        )
        assert sum(has_pixels for _, has_pixels in passes) == len(pictures)

        for picture in (A, B):  # The file changes between calls.
            picture.save(tmp_path / "same.png")
            (score,) = judge.score([shown([tmp_path / "same.png"])])
            assert score.value == approx(plain.expected(QUESTION, "The sea.", [picture]), abs=1e-5)


@pytest.mark.parametrize("layout", ["idefics3", "llava", "gemma3", "qwen2_5_vl"])
def test_an_image_token_in_a_reply_stays_text(models, layout):
    plain = models(layout)
    tokens = plain.processor.tokenizer
    special = {i: token.content for i, token in tokens.added_tokens_decoder.items() if token.special}
    with judge_of(plain) as judge:
        judge.start()
        engine = judge._engine_thread.engine
        logprobs, sent = engine.logprobs, []
        engine.logprobs = lambda prompts, token_ids: sent.extend(prompts) or logprobs(prompts, token_ids)
        replies = ["The sea.", " ".join(special.values())]
        scores = judge.score([shown(pictures, reply) for pictures in ([A], []) for reply in replies])
    assert [score.status for score in scores] == ["ok"] * 4
    controls = [[i for i in getattr(prompt, "ids", prompt) if i in special] for prompt in sent]
    assert controls[0] == controls[1] and controls[2] == controls[3]


def test_a_long_reply_is_cut_and_the_picture_is_not(plain):
    with judge_of(plain, max_length=420) as judge:
        (score,) = judge.score([shown([A], "x" * 100_000)])
    assert "response cut from 100,000 to 256 characters" in score.reason
    assert score.value == approx(plain.expected(QUESTION, "x" * 64 + "\n[...]\n" + "x" * 192, [A]), abs=1e-5)


def test_a_judge_with_no_verdict_is_asked_for_its_words_without_cutting_the_picture(plain):
    length = plain.inputs(TEMPLATE.format(question=QUESTION, response="The sea."), [A])["input_ids"].numel()
    with judge_of(plain, max_length=length + 1, min_label_probability=0.9) as judge:
        assert "below min_label_probability" in judge.score([shown([A])])[0].reason


def test_a_tools_pictures_follow_the_rows_and_cannot_fail_the_sample(plain):
    large = [noise(seed, (64, 64)) for seed in range(8)]
    samples = [with_tool_pictures(B, image=A), with_tool_pictures(*large, image=A)]
    samples += [with_tool_pictures(Image.new("RGB", size), B, image=A) for size in ((900, 2), (0, 0))]
    with judge_of(plain, max_length=256) as judge:
        scores = judge.score(samples)
    seen = [[A, B], [A, *large[-2:]], [A, B], [A, B]]
    assert values(scores) == approx([plain.expected(QUESTION, "The sea.", each) for each in seen], abs=1e-5)
    assert "6 of the tools' pictures left out" in scores[1].reason


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_crop_of_any_size_gets_a_score_in_half_precision(models, layout):
    sizes = [(0, 0), (0, 5), (1, 1), (3, 3), (50, 1), (50, 3), (1, 50), (3, 50), (900, 2)]
    with judge_of(models(layout), dtype="bfloat16") as judge:
        scores = judge.score([with_tool_pictures(Image.new("RGB", size, "red")) for size in sizes])
    assert [score.status for score in scores] == ["ok"] * len(sizes)


def test_a_completion_opens_no_file(plain, tmp_path, monkeypatch):
    path = tmp_path / "private.png"
    A.save(path)
    own_block = [{"type": "image", "image": str(path)}, {"type": "text", "text": "The sea."}]
    with judge_of(plain) as judge:
        judge.start()
        monkeypatch.setattr(Path, "open", lambda *_, **__: pytest.fail("a file was opened"))
        (own,) = judge.score([Sample(QUESTION, [{"role": "assistant", "content": own_block}])])
        returned = judge.score(
            [with_tool_pictures(form) for form in (path, path.as_uri(), {"path": str(path)})]
        )
    assert own.value == approx(plain.expected(QUESTION, "The sea.", []), abs=1e-5)
    assert all("a tool must return the picture itself" in score.reason for score in returned)


@pytest.mark.parametrize(
    ("pictures", "cause"),
    [
        (["missing.png"], "no such file"),
        ([b"plain text"], "not a PNG"),
        ([as_file(A)[:60]], "cannot be read"),
        ([Image.open(io.BytesIO(as_file(A)[:60]))], "cannot be read"),
        (["http://127.0.0.1:1/a.png"], "downloads nothing"),
        ([Image.new("RGB", (900, 2))], "no picture of 900 by 2 pixels"),
        ([noise(seed, (64, 64)) for seed in range(4)], "Raise max_length"),
    ],
)
def test_a_rows_picture_that_cannot_be_shown_fails_only_its_sample(plain, pictures, cause):
    with judge_of(plain, max_length=256) as judge:
        bad, good = judge.score([shown(pictures), shown([A])])
    assert (bad.status, good.status) == ("failed", "ok")
    assert cause in bad.reason


def test_images_false_judges_the_text_alone(models):
    plain = models("llava")
    with judge_of(plain, images=False) as judge:
        (score,) = judge.score([shown(["missing.png"])])
    assert score.value == approx(plain.expected(QUESTION, "The sea.", []), abs=1e-5)


def test_a_model_that_cannot_be_shown_pictures_says_why(models, tmp_path):
    def copy(name):
        return shutil.copytree(models("gemma3").path, tmp_path / name)

    (copy("bare") / "processor_config.json").unlink()
    (copy("blind") / "chat_template.jinja").write_text(chat_template(""))
    checkpoints.language_model(tmp_path / "text")
    causes = {
        "bare": "cannot be loaded",
        "blind": "does not put a picture",
        "text": "not a vision-language model",
    }
    for name, cause in causes.items():
        with Judge(tmp_path / name, template=TEMPLATE, min_label_probability=0) as judge:
            assert judge.score([shown([])])[0].status == "ok"
            for sample in (shown([A]), with_tool_pictures(A)):
                with pytest.raises(UsageError, match=rf"reads only text.*{cause}.*images=False"):
                    judge.score([sample])
        with pytest.raises(UsageError, match=cause):
            Judge(tmp_path / name, images=True).start()


def test_an_unknown_model_is_refused_if_sharing_a_picture_changes_its_logits(plain, monkeypatch):
    """This model forgets how far its picture shifted the positions."""
    monkeypatch.setattr(runner, "TESTED", ())
    with judge_of(plain) as judge:
        judge.start()
        base = judge._engine_thread.engine.model.base_model
        base.register_forward_hook(lambda *_: setattr(base, "rope_deltas", None))
        with pytest.raises(UsageError, match="gives other logits"):
            judge.score([shown([A])])


@pytest.mark.slow
@runs_example("guides/use-a-judge.md", containing="SmolVLM")
def test_smolvlm_tells_red_from_blue(example, tmp_path):
    """Its processor is set to make one tile of a picture and not 17, which saves a minute."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = tmp_path / "model"
    shutil.copytree(snapshot_download(name, ignore_patterns="onnx/*"), folder)
    checkpoints.edit_config(folder, "preprocessor_config.json", do_image_splitting=False)
    names = {}
    exec(example.replace(name, str(folder)), names)
    red, blue = values(names["scores"])
    assert red > 0.8 and blue < 0.1

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    plain = PlainVision(folder, model, transformers.AutoProcessor.from_pretrained(folder))
    sample = names["samples"][0]
    text = names["judge"].template.format(question=sample.question, response=sample.text)
    assert red == approx(plain.chance(plain.inputs(text, sample.images)), abs=1e-4)
