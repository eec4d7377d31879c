"""Turns the models' settings into workers. The supervisor runs this in a short-lived process.

It imports torch only if there may be a GPU, and transformers only if a model's exact size decides something.
"""

from workers import hub
from workers.devices.machine import Machine
from workers.plan.draft import Model, Worker
from workers.plan.groups import check_devices, choose_groups
from workers.plan.launches import make_launches
from workers.plan.memory import footprint, share_memory
from workers.protocol.launch import Launch, Plan, PlanRequest
from workers.protocol.settings import ModelSettings


def plan(models: list[ModelSettings], alone: bool = False, weights: bool = True) -> list[Launch]:
    """Devices are checked before anything is downloaded. Each revision is resolved here once, for all restarts.

    With `alone`, this very process will be the worker, so devices keep the numbers that it already knows.
    Without `weights`, only configs are downloaded.
    """
    return make_launches(_workers(PlanRequest(models=models), Machine(), weights), alone)


def replan(request: PlanRequest) -> Plan:
    """The same plan as on an empty machine, with the figures that say what can load beside the running workers."""
    machine = Machine(request.held)
    workers = _workers(request, machine, weights=True)
    footprints = [{name: footprint(worker, name, machine) for name in worker.devices} for worker in workers]
    capacity = {name: machine.memory(name).free for name in request.held}
    return Plan(launches=make_launches(workers, alone=False), footprints=footprints, capacity=capacity)


def _workers(request: PlanRequest, machine: Machine, weights: bool) -> list[Worker]:
    for settings in request.models:
        check_devices(settings, machine)
    workers = []
    for settings in request.models:
        if running := [each for each in request.unchanged if each.settings.served_name == settings.served_name]:
            model = Model(settings, hub.files_of(running[0]), running[0].warnings)
            groups = [launch.label.split("+") for launch in running]
        else:
            model = Model(settings, hub.fetch_all(settings, weights))
            groups = choose_groups(model, machine)
        workers += [Worker(model, group) for group in groups]
    share_memory(workers, machine)
    return workers
