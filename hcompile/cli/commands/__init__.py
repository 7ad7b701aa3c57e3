"""One module a command: `add_options(parser)`, and `run(**options)`, which calls the API and returns the exit status.

Nothing heavy is imported at the top of these modules, so that --help is quick.
"""

SUMMARIES = {
    "compile": "compile a trained head for a target; the default command",
    "verify": "compare the float, integer and emitted heads, and gate on the result",
    "inspect": "show a head's integer ops, widths, sizes and proven ranges",
    "features": "cache a backbone's features for a folder of images",
    "run": "detect with a compiled head: COCO results and pictures",
    "demo": "compile a shipped head to both targets, and print its parity table",
    "budget": "choose widths for each tensor under a limit on mAP drop, size or accumulators",
    "cost": "count a head's neurons, synapses and spikes, and fit it to Loihi 2's limits",
    "train": "train a head on annotated images",
    "fit": "solve for a head, or a small one-class circuit, in closed form",
    "prune": "zero as many weights as a head's mAP allows",
    "arena": "train, compile and rank several heads on several data sets",
}
