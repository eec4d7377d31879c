"""A worker's engine in the test's own process, stepped by hand."""

from workers.common.settings import ModelSettings
from workers.engine.sequence import Sequence
from workers.plan import plan
from workers.protocol.messages import GenerateRequest, Sampling, merge


def start_service(model, **settings):
    """Load a model just as a worker does."""
    from workers.model import startup

    defaults = {"devices": "cpu", "dtype": "float32"}
    (launch,) = plan([ModelSettings(model=str(model), **defaults | settings)], alone=True)
    return startup.start(launch)


def request(prompt, max_tokens, temperature=0, **fields):
    sampling = {name: fields.pop(name) for name in list(fields) if name in Sampling.model_fields}
    sampling = Sampling(temperature=temperature, **sampling)
    return GenerateRequest(prompt=prompt, max_tokens=max_tokens, sampling=sampling, **fields)


def run(engine, *requests, constrain=None, adapters=None):
    """Submit the requests together, and return each one's events merged into one."""
    held = adapters.held if adapters else {}
    sequences = [Sequence(each, constrain(each) if each.grammar else None, held.get(each.adapter)) for each in requests]
    merged = {sequence: {} for sequence in sequences}

    def publish(events):
        for sequence, event in events:
            merge(merged[sequence], event)

    engine.publish = publish
    for sequence in merged:
        engine.submit(sequence)
    while engine.step():
        pass
    return list(merged.values())
