"""`--check` and the `.npz` files that NumPy writes."""

import numpy as np
import onnx
import pytest


@pytest.fixture
def model(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]>
    model (float[1,2,3] x, int64[1] n) => (float[1,2,3] y, int64[1] m) { y = Tanh(x)  m = Add(n, n) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    return path


@pytest.fixture
def arrays(rng):
    x, n = rng.normal(size=(5, 1, 2, 3)).astype("float32"), np.arange(5).reshape(5, 1)
    return {"x": x, "n": n, "y": np.tanh(x), "m": 2 * n}


@pytest.fixture
def npz(tmp_path):
    def write(arrays, save=np.savez):
        save(path := tmp_path / "check.npz", **arrays)
        return path

    return write


def test_the_report_says_what_the_artifact_was_compared_with(kiln, model, arrays, npz):
    assert kiln.compile(model).report["verification"] == "SelfCheck"
    assert kiln.compile(model, "--no-verify").report["verification"] == "Skipped"
    assert kiln.compile(model, "--check", npz(arrays), "--no-verify").report["verification"] == "Reference"
    inputs = {"x": arrays["x"], "n": arrays["n"]}
    assert "5 given samples" in kiln.compile(model, "--check", npz(inputs)).report["verificationNote"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "form",
    [
        lambda a: a.astype("float64"),
        lambda a: a.astype(a.dtype.newbyteorder(">")),
        lambda a: a.astype("uint8") if a.dtype.kind == "i" else a,
        lambda a: a[:, 0],
        np.asfortranarray,
    ],
    ids=["float64", "big-endian", "uint8", "no batch axis", "fortran order"],
)
def test_arrays_are_read_in_any_form(kiln, model, arrays, npz, form, save):
    path = npz({name: form(array) if name in "xn" else array for name, array in arrays.items()}, save)
    assert kiln.compile(model, "--check", path).report["verification"] == "Reference"


@pytest.mark.parametrize(("name", "change"), [("y", 0.01), ("m", 1)])
def test_one_wrong_element_is_refused_with_its_place(kiln, model, arrays, npz, name, change):
    arrays[name].flat[-1] += change
    assert f'sample 4 of the check file, output "{name}"' in kiln.refusal(model, "--check", npz(arrays))


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"Y": np.zeros(5)}, 'the key "Y"'),
        ({"n": None}, 'no array for input "n"'),
        ({"x": np.zeros((5, 3, 2))}, "samples of shape [1,2,3]"),
        ({"x": np.zeros((4, 2, 3))}, '"x" has 4'),
        ({"x": np.full((5, 2, 3), np.nan)}, "NaN"),
        ({"n": np.full(5, 0.5)}, "0.5, and the model takes int64"),
        ({"n": np.array(list("abcde"))}, "use numbers"),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_refused(kiln, model, arrays, npz, change, saying):
    arrays = {name: array for name, array in (arrays | change).items() if array is not None}
    assert saying in kiln.refusal(model, "--check", npz(arrays))


def test_a_damaged_file_is_refused(kiln, model, arrays, npz):
    data = (path := npz(arrays)).read_bytes()
    path.write_bytes(data.replace(arrays["x"].tobytes()[:4], bytes(4)))
    assert "checksum" in kiln.refusal(model, "--check", path).lower()
    path.write_bytes(data[: len(data) // 2])
    assert "damaged" in kiln.refusal(model, "--check", path)
    path.write_bytes(b"x,n\n1,2\n")
    assert "not an .npz file" in kiln.refusal(model, "--check", path)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2)], ids=["as in the source", "as exposed"])
def test_a_channels_last_input_takes_samples_in_either_layout(kiln, model, arrays, npz, order):
    path = npz(arrays | {"x": arrays["x"].transpose(order)})
    assert kiln.compile(model, "--channels-last", "x", "--check", path).report["verification"] == "Reference"
