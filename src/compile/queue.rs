//! A queue's parameters: what the policy gives, and the rest derived from the rate.

use super::{Context, red};
use crate::diagnostic::{Code, Diagnostics};
use crate::model::{Classifier, Direction, Discipline, FLOW_KEYS, Filter, FilterSlot, Kind, Knob, Qdisc};
use crate::policy::{ClassSpec, Queue};
use crate::units::{self, UnitError};

/// What `auto` tries, best first.
pub const AUTO_KINDS: [Kind; 3] = [Kind::FqCodel, Kind::Sfq, Kind::Pfifo];

/// With no AQM, TCP keeps a queue nearly full, so this is close to the delay that it adds.
const FIFO_MICROS: u64 = 36_000;
/// TCP opens with as many.
const FEWEST_PACKETS: u64 = 10;
const TBF_MICROS: u64 = 50_000;
/// The most that a small guarantee raises a delay target to, since the class has it while it borrows too.
const BORROWING_TARGET_MICROS: u64 = 20_000;
/// With fewer queued, fq_codel's bulk flows keep running empty, and come back ahead of the flows that really are sparse.
const FAIR_TARGET_FRAMES: u64 = 12;
const LONGEST_FAIR_TARGET_MICROS: u64 = 15_000;
const LONGEST_TARGET_MICROS: u64 = 2_000_000;
/// An AQM's limit only guards memory, so it sits well above the delay that the AQM keeps.
const AQM_LIMIT_MICROS: u64 = 250_000;
/// A limit in bytes below one GSO packet stalls local TCP.
const GSO_BYTES: u64 = 65_536 + 4_096;
/// Below this rate, a small quantum lets short packets overtake full ones.
const SMALL_QUANTUM_BELOW: u64 = 100_000_000;
/// One host has few flows, and each bucket costs kernel memory in thousands of classes.
const FLOWS_PER_HOST: u64 = 128;
/// A table has thousands of rows, and each has two queues.
const FLOWS_PER_SUBSCRIBER: u64 = 64;

pub fn leaf(class: &ClassSpec, handle: u16, context: &Context, problems: &mut Diagnostics) -> Qdisc {
    let queue = &class.queue;
    let kind = queue.kind.unwrap_or_else(|| auto_kind(context, problems));
    context.require(kind, queue.span, problems);
    let mut qdisc = Qdisc::new(handle, complete(tuned(kind, class, context), queue, context, problems));
    if let Some(buckets) = kind.buckets_param().filter(|_| queue.hash_keys != 0) {
        if !context.features.flow {
            context.report_missing("flow classifier, which `hash_keys` needs", "cls_flow", queue.span, problems);
        }
        let flow = Classifier::Flow {
            keys: hash_keys(queue, context),
            // Buckets are numbered from 1 in 16 bits, and the packets of a 65,536th would be dropped.
            divisor: qdisc.discipline.get(buckets).min(u16::MAX.into()) as u32,
            perturb: 0,
            mapping: Default::default(),
        };
        qdisc.filters.insert(FilterSlot::at(1), Filter::new(flow));
    }
    qdisc
}

/// The uplink's queue comes after NAT, where only the connection still knows the LAN host.
fn hash_keys(queue: &Queue, context: &Context) -> u32 {
    let bit = |name| FLOW_KEYS.iter().position(|key| *key == name).map_or(0, |bit| 1 << bit);
    let hashes_lan_host = context.section.direction == Direction::Uplink && queue.hash_keys & bit("src") != 0;
    queue.hash_keys | if hashes_lan_host { bit("nfct-src") } else { 0 }
}

fn auto_kind(context: &Context, problems: &mut Diagnostics) -> Kind {
    let kind =
        AUTO_KINDS.into_iter().find(|kind| !context.features.missing_qdiscs.contains(kind)).unwrap_or(Kind::Pfifo);
    if kind != AUTO_KINDS[0] {
        let message = format!("this kernel has no fq_codel, so `qdisc: auto` is {} here", kind.name());
        problems.warn(
            Code::Fallback,
            context.section.span,
            message,
            format!("load the `sch_fq_codel` module for less delay, or write `qdisc: {}`", kind.name()),
        );
    }
    kind
}

/// A class drains at anything from its rate to its ceiling. Limits suit the ceiling, and delay targets both ends.
fn tuned(kind: Kind, class: &ClassSpec, context: &Context) -> Discipline {
    let frame = context.wire.frame();
    // The kernel empties a red queue at any change, so that does not follow a link that adapts.
    let is_pinned = kind == Kind::Red && context.section.adapt.is_some();
    let ceil = class.ceil_in_file.filter(|_| is_pinned).unwrap_or(class.ceil);
    let bytes_in = |micros| units::bytes_in(micros, ceil);
    let packets_in = |micros| bytes_in(micros).div_ceil(frame);
    let queue = Discipline::new(kind);
    // A target below one packet's time would drop from a queue of one.
    let target_at = |rate| (units::time_to_send(frame, rate) * 3 / 2).min(LONGEST_TARGET_MICROS);
    let borrowing = target_at(class.plan()[0]).min(BORROWING_TARGET_MICROS);
    let fair = match kind {
        Kind::FqCodel => units::time_to_send(FAIR_TARGET_FRAMES * frame, class.ceil).min(LONGEST_FAIR_TARGET_MICROS),
        _ => 0,
    };
    let target = queue.get(Knob::Target).max(target_at(class.ceil)).max(borrowing).max(fair);
    let interval = queue.get(Knob::Interval) + target - queue.get(Knob::Target);
    let bandwidth = context.byte_rate(ceil).min(u32::MAX.into());
    let fifo_packets = |rate, most| units::bytes_in(FIFO_MICROS, rate).div_ceil(frame).clamp(FEWEST_PACKETS, most);
    let gives = |knobs: &[Knob]| knobs.iter().any(|knob| class.queue.given.contains_key(knob));
    let flows = if class.from_table { FLOWS_PER_SUBSCRIBER } else { FLOWS_PER_HOST };
    let queue = if class.is_generated() && kind != Kind::Sfq { queue.with(Knob::Flows, flows) } else { queue };
    match kind {
        Kind::Pfifo => queue.with(Knob::Limit, fifo_packets(class.ceil, 1000)),
        Kind::Bfifo => queue.with(Knob::Limit, bytes_in(FIFO_MICROS).clamp(GSO_BYTES, 1 << 30)),
        Kind::Sfq if gives(&[Knob::Limit, Knob::Flows, Knob::Divisor, Knob::Redflowlimit]) => {
            queue.with(Knob::Quantum, frame.max(256))
        }
        Kind::Sfq => {
            // sfq cannot change in place, so it does not follow `qosctl set`.
            let depth = fifo_packets(class.ceil_in_file.unwrap_or(class.ceil), queue.get(Knob::Depth));
            queue.with(Knob::Quantum, frame.max(256)).with(Knob::Depth, depth)
        }
        Kind::Codel | Kind::Pie => queue.with(Knob::Target, target).with(Knob::Interval, interval),
        Kind::FqCodel => queue
            .with(Knob::Target, target)
            .with(Knob::Interval, interval)
            .with(Knob::Quantum, if class.ceil < SMALL_QUANTUM_BELOW { 300 } else { frame.max(256) })
            .with(Knob::Limit, packets_in(AQM_LIMIT_MICROS).clamp(256, 10_240)),
        Kind::FqPie => queue.with(Knob::Target, target).with(Knob::Quantum, frame.max(256)),
        Kind::Fq => queue
            .with(Knob::Quantum, (2 * frame).max(256))
            .with(Knob::InitialQuantum, 10 * frame)
            .with(Knob::FlowLimit, fifo_packets(class.ceil, 100)),
        Kind::Red => queue
            .with(Knob::Limit, bytes_in(AQM_LIMIT_MICROS).clamp(GSO_BYTES, 2 << 20))
            .with(Knob::Bandwidth, bandwidth),
        Kind::Choke => {
            queue.with(Knob::Limit, packets_in(AQM_LIMIT_MICROS).clamp(48, 2000)).with(Knob::Bandwidth, bandwidth)
        }
        Kind::Tbf => queue
            .with(Knob::Rate, context.byte_rate(class.ceil))
            .with(Knob::Latency, if gives(&[Knob::Limit]) { 0 } else { FIFO_MICROS }),
        _ => queue,
    }
}

/// Lays the policy's parameters over `base`, and brings the result to what the kernel will hold.
pub fn complete(base: Discipline, queue: &Queue, context: &Context, problems: &mut Diagnostics) -> Discipline {
    let mut discipline = queue.given.iter().fold(base, |discipline, (knob, given)| discipline.with(*knob, given.value));
    if let Err(error) = reconcile(&mut discipline, queue, context) {
        problems.error(Code::QueueParameters, queue.span, format!("{}: {}", discipline.name(), error.cause), error.fix);
    }
    for (param, value) in discipline.clone().values().filter(|(param, value)| !param.is_off(*value)) {
        discipline.set(param.knob, param.unit.representable(value, context.features.jiffy_nanos));
    }
    let largest = context.wire.largest_frame();
    let is_short = |knob: &Knob| (context.wire.frame()..largest).contains(&discipline.get(*knob));
    if discipline.kind == Kind::Tbf
        && let Some(knob) = [Knob::Burst, Knob::Mtu].into_iter().find(is_short)
    {
        let message = format!("tbf drops packets above its {knob}, and the interface's own MTU allows {largest} B");
        problems.warn(Code::QueueParameters, queue.span, message, "raise it, or remove the policy's `mtu`");
    }
    if let Some(limit) =
        queue.given.get(&Knob::Limit).filter(|limit| discipline.kind == Kind::Bfifo && limit.value < 65_536)
    {
        let message = format!(
            "a bfifo of {} cannot hold one GSO packet, which stalls TCP sent by this machine",
            units::size(limit.value)
        );
        problems.warn(
            Code::QueueParameters,
            limit.span,
            message,
            "write at least `64k`, or use a pfifo for a short queue",
        );
    }
    discipline
}

fn reconcile(discipline: &mut Discipline, queue: &Queue, context: &Context) -> Result<(), UnitError> {
    let given = |knob: Knob| queue.given.contains_key(&knob);
    let needs = |discipline: &Discipline, dependents: &[Knob], basis: Knob| match dependents
        .iter()
        .find(|knob| given(**knob))
    {
        Some(knob) if !given(basis) || discipline.get(basis) == 0 => Err(UnitError::new(
            format!("`{knob}` has no effect without `{basis}`"),
            format!("set `{basis}`, or remove `{knob}`"),
        )),
        _ => Ok(()),
    };
    match discipline.kind {
        Kind::Sfq => {
            needs(
                discipline,
                &[Knob::Min, Knob::Max, Knob::Avpkt, Knob::Burst, Knob::Probability, Knob::Ecn, Knob::Harddrop],
                Knob::Redflowlimit,
            )?;
            reconcile_sfq(discipline, &given)
        }
        Kind::Red => needs(discipline, &[Knob::Nodrop], Knob::Ecn).and_then(|()| red::derive(discipline)),
        Kind::Choke => red::derive(discipline),
        Kind::FqCodel if given(Knob::CeThresholdSelector) && !given(Knob::CeThreshold) => {
            needs(discipline, &[Knob::CeThresholdSelector], Knob::CeThreshold)
        }
        Kind::Tbf => needs(discipline, &[Knob::Mtu], Knob::Peakrate).and_then(|()| reconcile_tbf(discipline, context)),
        Kind::Cake if discipline.get(Knob::Raw) == 1 && given(Knob::Raw) && given(Knob::Overhead) => {
            Err(UnitError::new("`raw` turns `overhead` off", "remove one of them"))
        }
        Kind::Cake => {
            discipline.set(Knob::Target, discipline.get(Knob::Rtt) / 20);
            discipline.set(Knob::Raw, if given(Knob::Overhead) { 0 } else { discipline.get(Knob::Raw) });
            Ok(())
        }
        _ => Ok(()),
    }
}

/// The kernel quietly lowers `flows` to `divisor`, then `limit` and `flows` to fit each other.
fn reconcile_sfq(sfq: &mut Discipline, given: &dyn Fn(Knob) -> bool) -> Result<(), UnitError> {
    let divisor = sfq.get(Knob::Divisor);
    if given(Knob::Flows) && sfq.get(Knob::Flows) > divisor {
        return Err(UnitError::new(
            format!("{} flows cannot be active in {divisor} buckets", sfq.get(Knob::Flows)),
            "raise `divisor`, or lower `flows`",
        ));
    }
    sfq.set(Knob::Flows, sfq.get(Knob::Flows).min(divisor));
    let (limit, flows, depth) = (sfq.get(Knob::Limit), sfq.get(Knob::Flows), sfq.get(Knob::Depth));
    if flows * depth < 2 {
        return Err(UnitError::new("one flow of depth 1 is too short for the kernel", "raise `flows` or `depth`"));
    }
    if given(Knob::Limit) && limit > flows * depth {
        return Err(UnitError::new(
            format!("{flows} flows of depth {depth} cannot hold a limit of {limit}"),
            "raise `flows` or `depth`, or lower `limit`",
        ));
    }
    if given(Knob::Limit) && given(Knob::Flows) && flows > limit {
        return Err(UnitError::new(
            format!("{flows} flows cannot be active under a limit of {limit}"),
            "raise `limit`, or lower `flows`",
        ));
    }
    sfq.set(Knob::Limit, limit.min(flows * depth));
    if given(Knob::Limit) {
        sfq.set(Knob::Flows, flows.min(limit));
    }
    if !given(Knob::Redflowlimit) {
        return Ok(());
    }
    let usual = Discipline::new(Kind::Red);
    for knob in [Knob::Avpkt, Knob::Probability].into_iter().filter(|knob| !given(*knob)) {
        sfq.set(knob, usual.get(knob));
    }
    red::derive(sfq)
}

fn reconcile_tbf(tbf: &mut Discipline, context: &Context) -> Result<(), UnitError> {
    let (frame, largest) = (context.wire.frame(), context.wire.largest_frame());
    let (rate, peak) = (tbf.get(Knob::Rate), tbf.get(Knob::Peakrate));
    if peak != 0 && peak <= rate {
        return Err(UnitError::new(
            format!("a peakrate of {} is not above the rate of {}", units::rate(peak * 8), units::rate(rate * 8)),
            "raise it, or remove it",
        ));
    }
    if tbf.get(Knob::Limit) != 0 && tbf.get(Knob::Latency) != 0 {
        return Err(UnitError::new("`limit` and `latency` both size the queue", "remove one of them"));
    }
    for (knob, rate, least) in
        [(Knob::Burst, rate, 2 * frame), (Knob::Mtu, peak, frame)].into_iter().filter(|(_, rate, _)| *rate > 0)
    {
        let bytes = if tbf.get(knob) == 0 { (rate / 1000).max(least).max(largest) } else { tbf.get(knob) };
        if bytes < frame {
            return Err(UnitError::new(
                format!("a {knob} of {bytes} B would drop every full packet"),
                format!("write at least {frame}"),
            ));
        }
        let ticks = tbf.bucket_ticks(bytes, rate);
        if ticks == u32::MAX {
            return Err(UnitError::new(
                format!("a {knob} of {} lasts longer than the kernel can count", units::size(bytes)),
                "lower it, or raise the rate",
            ));
        }
        tbf.set(knob, tbf.bucket_bytes(ticks, rate));
    }
    match tbf.get(Knob::Limit) {
        0 => {
            let latency = if tbf.get(Knob::Latency) == 0 { TBF_MICROS } else { tbf.get(Knob::Latency) };
            let held =
                |rate: u64, bucket| (u128::from(rate) * u128::from(latency) / 1_000_000) as u64 + tbf.get(bucket);
            let limit = held(rate, Knob::Burst).min(if peak == 0 { u64::MAX } else { held(peak, Knob::Mtu) });
            tbf.set(Knob::Limit, limit.min(i32::MAX as u64));
            Ok(())
        }
        limit if limit < frame => Err(UnitError::new(
            format!("a limit of {limit} B cannot hold one full packet"),
            format!("write at least {frame}"),
        )),
        _ => Ok(()),
    }
}
