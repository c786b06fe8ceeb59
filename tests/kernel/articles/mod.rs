//! Published experiments, redone with policies from examples/. `scripts/bench articles` runs them.

mod bufferbloat;
mod chart;
mod htb_accuracy;
mod ingress;
mod probes;
mod slow_link;
