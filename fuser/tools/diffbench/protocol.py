"""How diff-bench talks to a side. Each side runs the worker of its own version of fuser:

    python -m fuser.tools.diffbench.worker SOCKET_DESCRIPTOR STORE_FOLDER

Each message is one line of JSON. The worker first says {"protocol", "version", "machine"}, and
then answers each {"request": NAME, ...} with the fields below, or else with {"error"}.

    collect  kind, items, size      fusions: [{name, inputs, error}], failure
    compile  fusion, inputs         seconds of CPU time to compile it with an empty cache
    code     fusion, target         kernels: [KernelCode], library_calls
    run      fusion, inputs         outputs
    place    fusion, inputs         (copies the inputs to fresh memory)
    time     fusion, cpu            seconds for one call on the inputs last placed

A worker that also greets with "requests" has those that it lists:

    sizes    fusion, target         trials: [Trial], unreached
    count    calls: fusion, inputs  instructions: one for each, isa
    gpu                             gpu: its name, or else reason

Its `collect` gives `notes`, and with each fusion the inputs of its other `calls`. Its `run`,
`place` and `time` take a `target`. Its `run` takes `threads`, and a `limit` of CPU seconds.

`collect` may also have `marker`, a file in which the worker keeps a key of the fusion that is
running, and `fatal`, which maps such keys to errors that it raises in place of those fusions.

`fusion` counts those that were collected. Inputs and outputs are as in `values`. A later version
may add requests and fields under the same number, and must go on speaking this one.
"""

VERSION = 1
WORKER_MODULE = "fuser.tools.diffbench.worker"
