"""Short ways to order a run and to read its record."""

from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.recipes.recipe import load_recipe, recipe_from_data, settle_timeout
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.cases import Backend, Case

H100 = "NVIDIA H100 80GB HBM3"


def spec_for(recipe, device="sim", inventory=None, limits=(), **case):
    """`recipe` is a name, a path or a list of actions."""
    if isinstance(recipe, list):
        recipe = recipe_from_data({"name": "trial", "actions": recipe, "limits": list(limits)})
    else:
        recipe = load_recipe(str(recipe))
    settled = settle_timeout(Case(recipe=recipe.name, **case), recipe, Backend(device))
    return RunSpec(
        run="run",
        node="node",
        case=settled,
        recipe=recipe.to_data(),
        device=Backend(device),
        inventory=inventory or Inventory(),
    )


def brief(kind, **parameters):
    """An action that ends after its least number of batches."""
    return {"kind": kind, "seconds": 0.001, **parameters}


def gemm(precision, size=64):
    return brief("gemm", precision=precision, size=size)


def verdicts(parts):
    return [str(part.verdict) for part in parts]


def measured(result, name):
    return next(measurement for measurement in result.measurements if measurement.name == name)
