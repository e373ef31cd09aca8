"""report.html in headless Chromium, which is found on the PATH or in $CHROMIUM."""

import html
import json
import os
import re
import subprocess

import networks
import onnx


def ask(artifact, script):
    """Opens a copy of the page that has no file beside it, and gives what the script returns."""
    (folder := artifact.path.parent / "browser").mkdir()
    probe = f"""<script>
        const all = selector => [...document.querySelectorAll(selector)];
        document.body.textContent = JSON.stringify((() => {{ {script} }})());
    </script>"""
    (page := folder / "page.html").write_text(artifact.path.with_name("report.html").read_text() + probe)
    quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command = [os.environ.get("CHROMIUM", "chromium"), "--headless", "--disable-gpu", f"--user-data-dir={folder}/data"]
    command += [*quiet, "--window-size=1280,900", "--dump-dom", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    done = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=200, check=True)
    return json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.DOTALL)[1]))


def test_the_page_colours_the_graph_and_shows_budgets_and_errors(kiln, tmp_path):
    model = onnx.load(source := networks.residual(tmp_path))
    name = model.graph.node[-1].name = "scores </title></script><img src=x> & co"
    onnx.save(model, source)
    flags = ["--device", "android-gpu", "--pin", "scores=cpu", "--max-size", "1Mi", *networks.int8(tmp_path)]
    artifact = kiln.compile(source, *flags)
    seen = ask(
        artifact,
        """return {
            fills: all(".graph rect").map(node => getComputedStyle(node).fill),
            memory: all(".memory rect").length,
            error: all(".error rect").length,
            others: all("[src], link").length,
            text: document.body.innerText,
        }""",
    )
    *on_gpu, on_cpu = seen["fills"]
    assert len(set(on_gpu)) == 1
    assert on_cpu != on_gpu[0]
    assert seen["memory"] == len(seen["fills"]) == len(artifact.report["ops"])
    assert seen["error"] == len(artifact.report["accuracy"]["layers"]) > 0
    assert seen["others"] == 0
    assert all(words in seen["text"] for words in (name, "pinned", "against 1048576 bytes", "application's help"))


def test_five_thousand_ops_fit_the_window_and_can_be_filtered_and_sorted(kiln, tmp_path):
    steps = "\n".join(
        f"[step{n}] v{n + 1} = {'Tanh' if n == 4321 else 'Neg' if n % 2 else 'Floor'}(v{n})" for n in range(5000)
    )
    source = networks.save(tmp_path, f"long (float[4096] v0) => (float[4096] v5000) {{ {steps} }}")
    seen = ask(
        kiln.compile(source, "--no-verify"),
        """
        const shown = () => all(".ops tbody tr:not([hidden])").map(row => row.cells[1].textContent);
        const page = document.documentElement, search = all("input")[0];
        const fits = page.scrollWidth <= page.clientWidth && page.scrollHeight < 3000;
        all(".ops button").find(button => button.textContent == "Time").click();
        const sorted = shown();
        search.value = "tanh";
        search.dispatchEvent(new Event("input"));
        return [fits, sorted.length, sorted[0], shown()]""",
    )
    assert seen == [True, 5000, "step4321", ["step4321"]]
