//! Queues that an earlier release set up, with the defaults of its time.

use crate::model::{Knob, Qdisc, State};

/// The first `RULE_DESIGN` with today's defaults for queues.
pub const SHORT_QUEUES_DESIGN: u32 = 2;
/// Those whose defaults were larger before `SHORT_QUEUES_DESIGN`.
pub const SHORTENED: [Knob; 6] =
    [Knob::Target, Knob::Interval, Knob::Limit, Knob::Depth, Knob::FlowLimit, Knob::ScellLog];

/// Takes over each of `knobs` where the live queue has more of it. Returns whether any had.
pub fn keep_longer_queues(wanted: &mut State, live: &State, knobs: &[Knob]) -> bool {
    fn keep(wanted: &mut Qdisc, live: &Qdisc, knobs: &[Knob]) -> bool {
        let mut has_kept = false;
        for (minor, child) in &mut wanted.children {
            has_kept |= live.children.get(minor).is_some_and(|live| keep(child, live, knobs));
        }
        for &knob in knobs.iter().filter(|_| wanted.children.is_empty()) {
            let (own, live) = (&mut wanted.discipline, &live.discipline);
            if own.kind == live.kind && own.get(knob) < live.get(knob) {
                own.set(knob, live.get(knob));
                has_kept = true;
            }
        }
        has_kept
    }
    let roots = wanted
        .devices
        .iter_mut()
        .filter_map(|(name, device)| device.root.as_mut().zip(live.devices.get(name)?.root.as_ref()));
    roots.fold(false, |has_kept, (wanted, live)| keep(wanted, live, knobs) | has_kept)
}
