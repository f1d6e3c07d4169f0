"""Each format through its real reader."""

import io
import subprocess

import dotenv
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.errors import BadInput
from autotune.outputs import export

DIVISIONS = "roundup_power2_divisions:[256:1,>:4]"
values = st.text(" ,>'\"\\$#`=:[]*;&é{}aN1", max_size=12) | st.sampled_from(
    [DIVISIONS, "no", "1e3"]
)
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def in_shell(script):
    command = ["sh", "-c", f"{script}\nprintenv KEY"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout[:-1]


def rendered(value, format):
    try:
        return export.render({"KEY": value}, format)
    except BadInput:
        return None


@seeded
@given(values)
def test_shell_and_configmap_carry_any_value(value):
    assert in_shell(export.render({"KEY": value}, "shell")) == value
    assert yaml.safe_load(export.render({"KEY": value}, "configmap"))["data"] == {"KEY": value}


@seeded
@given(values)
def test_bare_formats_carry_a_value_or_refuse_it(value):
    if text := rendered(value, "env"):
        assert text == f"KEY={value}\n"  # Docker takes the rest of the line as it is.
        assert dotenv.dotenv_values(stream=io.StringIO(text)) == {"KEY": value}
    if text := rendered(value, "deepspeed"):
        assert in_shell(f"export {text}") == value


@seeded
@given(values, st.sampled_from(["env", "shell"]))
def test_we_read_what_we_write(tmp_path_factory, value, format):
    path = tmp_path_factory.getbasetemp() / "exported"
    if text := rendered(value, format):
        path.write_text(text)
        assert export.read_env_file(path) == {"KEY": value}


def test_only_deepspeed_refuses_a_redirect():
    assert [name for name in export.FORMATS if not rendered(DIVISIONS, name)] == ["deepspeed"]
    assert all(rendered("backend:vmm,page_size:16MiB", name) for name in export.FORMATS)
    assert not any(rendered("a\nB=c", name) for name in export.FORMATS)


def test_a_torch_only_script_switches_an_earlier_bundled_setting_off():
    script = export.render({"PYTORCH_ALLOC_CONF": ""}, "shell")
    assert (
        in_shell(f"AUTOTUNE_ALLOC_CONF=x\n{script}export KEY=${{AUTOTUNE_ALLOC_CONF-off}}") == "off"
    )


def test_an_unknown_format_names_the_nearest():
    with pytest.raises(BadInput, match="Did you mean `configmap`"):
        export.render({}, "config-map")


@pytest.mark.parametrize("format", ["env", "shell", "configmap"])
def test_a_comment_stands_before_the_fallback_and_only_there(format):
    fallback = {"PYTORCH_CUDA_ALLOC_CONF": DIVISIONS, "PYTORCH_ALLOC_CONF": DIVISIONS}
    text = export.render(fallback | {"AUTOTUNE_ALLOC_CONF": "backend:vmm"}, format)
    before, _, after = text.partition("fallback")
    assert ("AUTOTUNE_ALLOC_CONF" in before, len(after.splitlines()[1:])) == (True, 2)
    assert "#" not in export.render(fallback, format)


def test_an_env_file_is_one_bare_assignment_a_line_as_first_released(tmp_path):
    variables = {"AUTOTUNE_ALLOC_CONF": "backend:vmm", "PYTORCH_ALLOC_CONF": "backend:native"}
    (tmp_path / "best.env").write_text(export.render(variables, "env", {"batch": 4}))
    line = "env $(cat best.env) printenv AUTOTUNE_ALLOC_CONF PYTORCH_ALLOC_CONF"
    printed = subprocess.check_output(line, shell=True, cwd=tmp_path, text=True)
    assert printed.split() == list(variables.values())


def test_deepspeeds_file_has_no_comment_since_its_reader_fails_on_one():
    variables = {"AUTOTUNE_ALLOC_CONF": "backend:vmm", "PYTORCH_ALLOC_CONF": ""}
    lines = export.render(variables, "deepspeed", {"batch": 4, "note": "a b"}).splitlines()
    assert lines == [*map("=".join, variables.items()), "AUTOTUNE_PARAMETER_batch=4"]


def test_job_parameters_are_read_back_and_one_that_cannot_be_is_named(tmp_path):
    parameters = {"batch": 16, "flag": "", "note": "it's\nA=1"}
    (tmp_path / "best.env").write_text(export.render({"KEY": "1"}, "env", parameters))
    variables = export.read_env_file(tmp_path / "best.env")
    assert export.parameters_in(variables) == {"batch": "16", "flag": ""}
    assert "#omitted=note" in (tmp_path / "best.env").read_text().split()
    assert "'note' is" in export.render({"KEY": "1"}, "shell", parameters)
