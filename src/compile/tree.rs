//! The qdisc tree of one direction, under each scheduler.

use super::allocate::parent_minor;
use super::{Context, burst, hfsc, htb, queue, scheduler_kinds, steering};
use crate::diagnostic::{Code, Diagnostics};
use crate::model::names::{self, DEFAULT_MINOR, LINK_MINOR, Slot};
use crate::model::{self, Direction, Discipline, Kind, Knob, Qdisc, Shape};
use crate::policy::{Class, Queue, Scheduler};

/// The one class of a tbf, which its child qdisc hangs from.
const TBF_CLASS: u16 = 1;
/// qfq drops a larger packet, and the tbf above it cuts up only those that exceed its burst.
const QFQ_LARGEST_PACKET: u64 = 1 << 16;
/// qfq's weights end at 1024.
const LINK_WEIGHT: u128 = 1000;

impl Context<'_> {
    /// The handle of the qdisc that holds the classes.
    pub(super) fn handle(&self) -> u16 {
        let slot = match self.section.scheduler {
            Scheduler::Htb => Slot::Htb,
            Scheduler::Hfsc => Slot::Hfsc,
            Scheduler::Qfq => Slot::Qfq,
            Scheduler::Tbf => Slot::Tbf,
            Scheduler::Cake => Slot::Cake,
            Scheduler::None => Slot::Unshaped,
        };
        names::handle(&self.device, slot)
    }
}

pub fn build(context: &Context, problems: &mut Diagnostics) -> Qdisc {
    let section = context.section;
    for kind in scheduler_kinds(section.scheduler) {
        context.require(*kind, section.span, problems);
    }
    let shaper = section.shaper.clone().unwrap_or_default();
    let only_class = &section.classes[section.default];
    let root = match section.scheduler {
        Scheduler::None => return queue::leaf(only_class, context.handle(), context, problems),
        Scheduler::Cake => return cake(&shaper, context, problems),
        Scheduler::Htb => {
            let shapes = htb::Shapes::new(context, problems);
            classful(Kind::Htb, context, problems, |class, problems| shapes.of(class, problems))
        }
        Scheduler::Hfsc => {
            hfsc::check_latencies(context, problems);
            classful(Kind::Hfsc, context, problems, |class, problems| hfsc::shape(class, context, problems))
        }
        Scheduler::Qfq => {
            let qfq = classful(Kind::Qfq, context, problems, |class, _| qfq_shape(class, context));
            tbf(&shaper, Some(qfq), context, problems)
        }
        Scheduler::Tbf => {
            let sizes_own_queue = shaper.given.contains_key(&Knob::Limit) || shaper.given.contains_key(&Knob::Latency);
            let child = (!sizes_own_queue)
                .then(|| queue::leaf(only_class, names::handle(&context.device, Slot::UnderTbf), context, problems));
            tbf(&shaper, child, context, problems)
        }
    };
    Qdisc { stab: context.wire.stab(), ..root }
}

fn classful(
    kind: Kind,
    context: &Context,
    problems: &mut Diagnostics,
    shape: impl Fn(&Class, &mut Diagnostics) -> Shape,
) -> Qdisc {
    let section = context.section;
    let mut qdisc = Qdisc::new(context.handle(), Discipline::new(kind).with(Knob::Default, DEFAULT_MINOR.into()));
    let is_flat = kind == Kind::Qfq;
    for (class, ids) in section.classes.iter().zip(&context.ids) {
        let parent = if is_flat { 0 } else { parent_minor(class, &context.ids) };
        qdisc.classes.insert(ids.minor, model::Class { parent, shape: shape(class, problems) });
        if class.leaf {
            qdisc.children.insert(ids.minor, queue::leaf(class, ids.minor, context, problems));
        }
    }
    if qdisc.classes.values().any(|class| class.parent == LINK_MINOR) {
        let link = Class { span: section.span, rate: section.rate, ceil: section.rate, ..Class::default() };
        qdisc.classes.insert(LINK_MINOR, model::Class { parent: 0, shape: shape(&link, problems) });
    }
    qdisc.filters = steering::class_filters(context, problems);
    qdisc
}

fn qfq_shape(class: &Class, context: &Context) -> Shape {
    let link = u128::from(context.section.rate.max(1));
    let weight = (u128::from(class.rate) * LINK_WEIGHT + link / 2) / link;
    Shape::Qfq {
        weight: weight.clamp(1, LINK_WEIGHT) as u32,
        maxpkt: context.wire.frame().clamp(512, QFQ_LARGEST_PACKET) as u32,
    }
}

fn tbf(given: &Queue, child: Option<Qdisc>, context: &Context, problems: &mut Diagnostics) -> Qdisc {
    let section = context.section;
    let burst = section.burst.map_or(0, |_| burst::bytes(None, section.rate, "burst", context, problems));
    let burst = if section.scheduler == Scheduler::Qfq { qfq_burst(burst, context, problems) } else { burst };
    let base = Discipline::new(Kind::Tbf).with(Knob::Rate, context.byte_rate(section.rate)).with(Knob::Burst, burst);
    let given = Queue { span: if given.kind.is_some() { given.span } else { section.span }, ..given.clone() };
    let discipline = if section.rate == 0 { base } else { queue::complete(base, &given, context, problems) };
    let mut root = Qdisc::new(names::handle(&context.device, Slot::Tbf), discipline);
    root.children.extend(child.map(|child| (TBF_CLASS, child)));
    root
}

/// Zero leaves the choice to tbf's default, a millisecond of the rate.
fn qfq_burst(given: u64, context: &Context, problems: &mut Diagnostics) -> u64 {
    // Short of the limit, since a burst is rounded up to whole ticks.
    let most = (QFQ_LARGEST_PACKET - 1024).max(context.wire.frame());
    if let Some(burst) = context.section.burst.filter(|_| given > QFQ_LARGEST_PACKET) {
        let message = "a burst above 64 kB lets whole GSO packets reach qfq, which drops the largest";
        problems.warn(Code::BurstLong, burst.span, message, "write at most `63k`, or remove `burst`");
    }
    if given == 0 && context.byte_rate(context.section.rate) / 1000 > most { most } else { given }
}

/// cake counts the link layer by itself, from the IP length, so it needs no size table.
fn cake(given: &Queue, context: &Context, problems: &mut Diagnostics) -> Qdisc {
    let is_downlink = context.section.direction == Direction::Downlink;
    let mut base = Discipline::new(Kind::Cake)
        .with(Knob::Bandwidth, context.section.rate / 8)
        .with(Knob::Ingress, is_downlink.into());
    if let Some(link) = context.wire.link {
        base = base
            .with(Knob::Raw, 0)
            .with(Knob::Framing, link.framing as u64)
            .with(Knob::Overhead, (link.overhead as u32).into())
            .with(Knob::Mpu, link.mpu.into());
    }
    Qdisc::new(context.handle(), queue::complete(base, given, context, problems))
}
