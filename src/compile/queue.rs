//! A queue's parameters: what the policy gives, and the rest derived from the rate.

use super::{Context, red, report_missing};
use crate::diagnostic::{Code, Diagnostics};
use crate::model::{Classifier, Direction, Discipline, FLOW_KEYS, Filter, FilterSlot, Kind, Qdisc};
use crate::policy::{Class, Queue};
use crate::units::{self, UnitError};

/// What `auto` tries, best first.
pub const AUTO_KINDS: [Kind; 3] = [Kind::FqCodel, Kind::Sfq, Kind::Pfifo];

const FIFO_MICROS: u64 = 50_000;
/// An AQM's limit only guards memory, so it sits well above the delay that the AQM keeps.
const AQM_LIMIT_MICROS: u64 = 250_000;
/// A limit in bytes below one GSO packet stalls local TCP.
const GSO_BYTES: u64 = 65_536 + 4_096;
/// Below this rate, a small quantum lets short packets overtake full ones.
const SMALL_QUANTUM_BELOW: u64 = 100_000_000;
/// One host has few flows, and each bucket costs kernel memory in thousands of classes.
const FLOWS_PER_HOST: u64 = 128;

pub fn leaf(class: &Class, handle: u16, context: &Context, problems: &mut Diagnostics) -> Qdisc {
    let queue = &class.queue;
    let kind = queue.kind.unwrap_or_else(|| auto_kind(context, problems));
    context.require(kind, queue.span, problems);
    let mut qdisc = Qdisc::new(handle, complete(tuned(kind, class, context), queue, context, problems));
    if let Some(buckets) = kind.buckets_param().filter(|_| queue.hash_keys != 0) {
        if !context.features.flow {
            report_missing("flow classifier, which `hash_keys` needs", "cls_flow", queue.span, problems);
        }
        let flow = Classifier::Flow {
            keys: hash_keys(queue, context),
            // Buckets are numbered from 1 in 16 bits, and the packets of a 65,536th would be dropped.
            divisor: qdisc.discipline.get(buckets).min(u16::MAX.into()) as u32,
            perturb: 0,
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

/// Delay targets suit the class's rate, which it drains at under load; limits suit its ceiling.
fn tuned(kind: Kind, class: &Class, context: &Context) -> Discipline {
    let frame = context.wire.frame();
    let bytes_in = |micros| units::bytes_in(micros, class.ceil);
    let packets_in = |micros| bytes_in(micros).div_ceil(frame);
    let queue = Discipline::new(kind);
    // A target below one packet's time would drop from a queue of one.
    let target = queue.get("target").max((units::time_to_send(frame, class.rate) * 3 / 2).min(2_000_000));
    let interval = queue.get("interval") + target - queue.get("target");
    let bandwidth = context.byte_rate(class.rate).min(u32::MAX.into());
    let queue = if class.per_host && kind != Kind::Sfq { queue.with("flows", FLOWS_PER_HOST) } else { queue };
    match kind {
        Kind::Pfifo => queue.with("limit", packets_in(FIFO_MICROS).clamp(10, 1000)),
        Kind::Bfifo => queue.with("limit", bytes_in(FIFO_MICROS).clamp(GSO_BYTES, 1 << 30)),
        Kind::Sfq => queue.with("quantum", frame),
        Kind::Codel | Kind::Pie => queue.with("target", target).with("interval", interval),
        Kind::FqCodel => queue
            .with("target", target)
            .with("interval", interval)
            .with("quantum", if class.ceil < SMALL_QUANTUM_BELOW { 300 } else { frame.max(256) })
            .with("limit", packets_in(AQM_LIMIT_MICROS).clamp(256, 10_240)),
        Kind::FqPie => queue.with("target", target).with("quantum", frame.max(256)),
        Kind::Fq => queue.with("quantum", (2 * frame).max(256)).with("initial_quantum", 10 * frame),
        Kind::Red => {
            queue.with("limit", bytes_in(AQM_LIMIT_MICROS).clamp(GSO_BYTES, 2 << 20)).with("bandwidth", bandwidth)
        }
        Kind::Choke => queue.with("limit", packets_in(AQM_LIMIT_MICROS).clamp(48, 2000)).with("bandwidth", bandwidth),
        Kind::Tbf => queue.with("rate", context.byte_rate(class.ceil)),
        _ => queue,
    }
}

/// Lays the policy's parameters over `base`, and brings the result to what the kernel will hold.
pub fn complete(base: Discipline, queue: &Queue, context: &Context, problems: &mut Diagnostics) -> Discipline {
    let mut discipline = queue.given.iter().fold(base, |discipline, (name, given)| discipline.with(name, given.value));
    if let Err(error) = reconcile(&mut discipline, queue, context) {
        problems.error(Code::QueueParameters, queue.span, format!("{}: {}", discipline.name(), error.cause), error.fix);
    }
    for (param, value) in discipline.clone().values().filter(|(param, value)| !param.is_off(*value)) {
        discipline.set(param.name, param.unit.representable(value, context.features.jiffy_nanos));
    }
    if let Some(limit) = queue.given.get("limit").filter(|limit| discipline.kind == Kind::Bfifo && limit.value < 65_536)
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
    let given = |name: &str| queue.given.contains_key(name);
    let needs =
        |discipline: &Discipline, dependents: &[&str], basis: &str| match dependents.iter().find(|name| given(name)) {
            Some(name) if !given(basis) || discipline.get(basis) == 0 => Err(UnitError::new(
                format!("`{name}` has no effect without `{basis}`"),
                format!("set `{basis}`, or remove `{name}`"),
            )),
            _ => Ok(()),
        };
    match discipline.kind {
        Kind::Sfq => {
            needs(discipline, &["min", "max", "avpkt", "burst", "probability", "ecn", "harddrop"], "redflowlimit")?;
            reconcile_sfq(discipline, &given)
        }
        Kind::Red => needs(discipline, &["nodrop"], "ecn").and_then(|()| red::derive(discipline)),
        Kind::Choke => red::derive(discipline),
        Kind::FqCodel if given("ce_threshold_selector") && !given("ce_threshold") => {
            needs(discipline, &["ce_threshold_selector"], "ce_threshold")
        }
        Kind::Tbf => needs(discipline, &["mtu"], "peakrate").and_then(|()| reconcile_tbf(discipline, context)),
        Kind::Cake if discipline.get("raw") == 1 && given("raw") && given("overhead") => {
            Err(UnitError::new("`raw` turns `overhead` off", "remove one of them"))
        }
        Kind::Cake => {
            discipline.set("target", discipline.get("rtt") / 20);
            discipline.set("raw", if given("overhead") { 0 } else { discipline.get("raw") });
            Ok(())
        }
        _ => Ok(()),
    }
}

/// The kernel quietly lowers `flows` to `divisor`, then `limit` and `flows` to fit each other.
fn reconcile_sfq(sfq: &mut Discipline, given: &dyn Fn(&str) -> bool) -> Result<(), UnitError> {
    let divisor = sfq.get("divisor");
    if given("flows") && sfq.get("flows") > divisor {
        return Err(UnitError::new(
            format!("{} flows cannot be active in {divisor} buckets", sfq.get("flows")),
            "raise `divisor`, or lower `flows`",
        ));
    }
    sfq.set("flows", sfq.get("flows").min(divisor));
    let (limit, flows, depth) = (sfq.get("limit"), sfq.get("flows"), sfq.get("depth"));
    if given("limit") && limit > flows * depth {
        return Err(UnitError::new(
            format!("{flows} flows of depth {depth} cannot hold a limit of {limit}"),
            "raise `flows` or `depth`, or lower `limit`",
        ));
    }
    if given("limit") && given("flows") && flows > limit {
        return Err(UnitError::new(
            format!("{flows} flows cannot be active under a limit of {limit}"),
            "raise `limit`, or lower `flows`",
        ));
    }
    sfq.set("limit", limit.min(flows * depth));
    if given("limit") {
        sfq.set("flows", flows.min(limit));
    }
    if !given("redflowlimit") {
        return Ok(());
    }
    let usual = Discipline::new(Kind::Red);
    for name in ["avpkt", "probability"].into_iter().filter(|name| !given(name)) {
        sfq.set(name, usual.get(name));
    }
    red::derive(sfq)
}

fn reconcile_tbf(tbf: &mut Discipline, context: &Context) -> Result<(), UnitError> {
    let frame = context.wire.frame();
    let (rate, peak) = (tbf.get("rate"), tbf.get("peakrate"));
    if peak != 0 && peak <= rate {
        return Err(UnitError::new(
            format!("a peakrate of {} is not above the rate of {}", units::rate(peak * 8), units::rate(rate * 8)),
            "raise it, or remove it",
        ));
    }
    if tbf.get("limit") != 0 && tbf.get("latency") != 0 {
        return Err(UnitError::new("`limit` and `latency` both size the queue", "remove one of them"));
    }
    for (name, rate, least) in
        [("burst", rate, 2 * frame), ("mtu", peak, frame)].into_iter().filter(|(_, rate, _)| *rate > 0)
    {
        let bytes = if tbf.get(name) == 0 { (rate / 1000).max(least) } else { tbf.get(name) };
        if bytes < frame {
            return Err(UnitError::new(
                format!("a {name} of {bytes} B would drop every full packet"),
                format!("write at least {frame}"),
            ));
        }
        let ticks = tbf.bucket_ticks(bytes, rate);
        if ticks == u32::MAX {
            return Err(UnitError::new(
                format!("a {name} of {} lasts longer than the kernel can count", units::size(bytes)),
                "lower it, or raise the rate",
            ));
        }
        tbf.set(name, tbf.bucket_bytes(ticks, rate));
    }
    match tbf.get("limit") {
        0 => {
            let latency = if tbf.get("latency") == 0 { FIFO_MICROS } else { tbf.get("latency") };
            let held =
                |rate: u64, bucket| (u128::from(rate) * u128::from(latency) / 1_000_000) as u64 + tbf.get(bucket);
            let limit = held(rate, "burst").min(if peak == 0 { u64::MAX } else { held(peak, "mtu") });
            tbf.set("limit", limit.min(i32::MAX as u64));
            Ok(())
        }
        limit if limit < frame => Err(UnitError::new(
            format!("a limit of {limit} B cannot hold one full packet"),
            format!("write at least {frame}"),
        )),
        _ => Ok(()),
    }
}
