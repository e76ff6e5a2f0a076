"""The manual's examples run as they stand, and it mentions what the code has."""

import re
import textwrap

import pytest

from tests.launching import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL, SOLVER = ROOT / "docs" / "tutorial.md", ROOT / "docs" / "examples" / "conjugate_gradient.py"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(launch, page):
    examples = blocks(page, "python")
    # One job for the page: each example gets its own namespace, and checks its own result.
    program = f"for source in {examples!r}:\n    exec(source, {{}})\n    print('ran', flush=True)"
    assert launch.script(program, before=["-m", "mpi4py"]).stdout.count("ran") == 2 * len(examples)


def test_the_tutorial_quotes_its_example():
    excerpts, source = blocks(TUTORIAL, "py"), re.sub(r"  # type: ignore.*", "", SOLVER.read_text())
    assert excerpts
    for excerpt in excerpts:
        assert any("\n" + textwrap.indent(excerpt, " " * depth) in source for depth in (0, 4, 8)), excerpt


def test_the_tutorial_starts_from_plain_mpi4py_with_the_same_answer(launch):
    def solve(mode):
        # Five steps are far from convergence, so the two solutions agree only if each step does.
        program = f"""
            import runpy, sys

            sys.argv[1:] = ["--mode", {mode!r}, "--size", "6", "--steps", "5"]
            example = runpy.run_path({str(SOLVER)!r}, run_name="__main__")
            assert ("gpumpi" in sys.modules) == {mode != "by-hand"}
            world = example["MPI"].COMM_WORLD
            solver = example["make_solver"](world)
            for _ in range(5):
                solver.step()
            for part in world.gather(solver.solution.get()) or []:
                print(*part.flat)
        """
        summary, solution = launch.script(program, before=["-m", "mpi4py"], ranks=3).stdout.split("\n", 1)
        return summary.split("relative residual")[1], [float(cell) for cell in solution.split()]

    (residual, solution), (plain_residual, plain_solution) = solve("blocking"), solve("by-hand")
    assert residual == plain_residual and len(solution) == 3 * 6 * 6 and min(solution) > 0
    assert solution == pytest.approx(plain_solution, rel=1e-10)


def test_profile_example():
    from gpumpi._selector import profile

    (example,) = blocks(ROOT / "docs" / "protocols.md", "toml")
    assert profile.parse(example).routes["side"][0] == (24 << 10, ("eager",))


def test_every_setting_is_documented():
    from gpumpi._base.settings import PARSERS

    assert set(re.findall(r"^\| `(GPUMPI_\w+)`", (ROOT / "docs" / "settings.md").read_text(), re.M)) == set(PARSERS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target
