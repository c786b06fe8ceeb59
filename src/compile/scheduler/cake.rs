//! cake: shaper and queue in one.

use super::{Design, Sharing};
use crate::compile::{Context, queue};
use crate::diagnostic::Diagnostics;
use crate::model::names::Slot;
use crate::model::{Direction, Discipline, Kind, Knob, Qdisc};
use crate::policy::Grammar;

pub static DESIGN: Design = Design {
    grammar: Grammar { section_keys: &["cake"], shaper: Some(Kind::Cake), ..Grammar::PLAIN },
    sharing: Sharing::Alone,
    kinds: &[Kind::Cake],
    slot: Slot::Cake,
    needs_catch_all: false,
    counts_arrivals: false,
    build,
};

/// cake counts the link layer by itself, from the IP length, so it needs no size table.
fn build(context: &Context, problems: &mut Diagnostics) -> Qdisc {
    let section = context.section;
    let mut base = Discipline::new(Kind::Cake)
        .with(Knob::Bandwidth, section.rate / 8)
        .with(Knob::Ingress, (section.direction == Direction::Downlink).into());
    if let Some(link) = context.wire.link {
        base = base
            .with(Knob::Raw, 0)
            .with(Knob::Framing, link.framing as u64)
            .with(Knob::Overhead, (link.overhead as u32).into())
            .with(Knob::Mpu, link.mpu.into());
    }
    Qdisc::new(context.handle(), queue::complete(base, &section.shaper.clone().unwrap_or_default(), context, problems))
}
