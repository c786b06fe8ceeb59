//! What someone else's qdiscs and classes have that a rollback would not give them again.
//!
//! An attribute counts unless it is known to be sent back, or to be a report or a default.

use super::attributes::{Bytes, View};
use super::dump::Record;
use super::options::{self, TCA_OPTIONS};
use super::stats::TCA_STATS2;
use super::{class, stab};
use crate::model::{Discipline, Handle, Kind, Shape};

const TCA_STATS_RATE_EST: u16 = 2;
const TCA_HTB_OFFLOAD: u16 = 9;
const TCA_TBF_PAD: u16 = 8;
const TCA_CAKE_PAD: u16 = 1;
const TCA_RED_EARLY_DROP_BLOCK: u16 = 5;
const TCA_RED_MARK_BLOCK: u16 = 6;
const TCA_FQ_PRIOMAP: u16 = 16;
const TCA_FQ_WEIGHTS: u16 = 17;
const TCA_FQ_OFFLOAD_HORIZON: u16 = 18;
const FQ_BANDS: u32 = 3;
const FQ_PRIOMAP: [u8; 16] = [1, 2, 2, 2, 1, 2, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1];
const FQ_WEIGHTS: [u32; 3] = [9 << 16, 3 << 16, 1 << 16];
const TCA_NETEM_SLOT: u16 = 12;
/// The size of `struct tc_netem_qopt`, its `jitter`, and `dist_jitter` in `struct tc_netem_slot`.
const NETEM_STRUCT_SIZE: usize = 24;
const NETEM_JITTER: usize = 20;
const NETEM_SLOT_JITTER: usize = 32;

pub fn of_qdisc(record: &Record, discipline: &Discipline) -> Vec<String> {
    let mut parts = of_options(record.options(), discipline);
    parts.extend(record.unknown_attributes().into_iter().map(|id| format!("attribute {id}")));
    if has_estimator(record) {
        parts.push("the rate estimator".into());
    }
    let table = record.attributes().get(stab::TCA_STAB);
    if table.is_some_and(|table| record.parent != Handle::ROOT || !stab::is_whole(table)) {
        parts.push("the size table".into());
    }
    parts.into_iter().map(|part| format!("{part} of the {} qdisc {}", record.kind, record.handle)).collect()
}

pub fn of_class(record: &Record, shape: &Shape) -> Vec<String> {
    let id = record.handle;
    let is_whole = class::is_whole(shape, record.options()) && record.unknown_attributes().is_empty();
    let parts = [
        (id.minor == 0 && !record.options().0.is_empty()).then(|| format!("the curves of the root class {id}")),
        (!is_whole).then(|| format!("some options of class {id}")),
        has_estimator(record).then(|| format!("the rate estimators of the classes of {:x}:", id.major)),
    ];
    parts.into_iter().flatten().collect()
}

/// The kernel lists its estimate, but not its settings.
fn has_estimator(record: &Record) -> bool {
    record.attributes().at(TCA_STATS2).get(TCA_STATS_RATE_EST).is_some()
}

fn of_options(theirs: View, discipline: &Discipline) -> Vec<String> {
    let encoded = options::encode(discipline);
    let ours = View(&encoded.0).at(TCA_OPTIONS);
    let only_if = |holds: bool, part: &str| Vec::from_iter(holds.then(|| part.to_string()));
    match discipline.kind {
        // Its options go back as they were listed, but the kernel never lists these tables.
        Kind::Other if discipline.name() == "netem" => {
            let slot = theirs.skip(NETEM_STRUCT_SIZE).at(TCA_NETEM_SLOT);
            only_if(theirs.u32(NETEM_JITTER) != 0 || slot.u64(NETEM_SLOT_JITTER) != 0, "any distribution table")
        }
        // pfifo_fast lists a priority map that nothing can change.
        Kind::Other | Kind::PfifoFast => Vec::new(),
        // A struct, which a newer kernel may have lengthened.
        Kind::Pfifo | Kind::Bfifo | Kind::Sfq | Kind::Hfsc => {
            only_if(!theirs.skip(ours.0.len()).is_zero(), "some options")
        }
        kind => {
            let is_sent = |id, value: View| ours.get(id).is_some_and(|sent| value.skip(sent.0.len()).is_zero());
            let unsent = theirs.attributes().filter(|(id, value)| !is_sent(*id, *value));
            unsent.filter_map(|(id, value)| unsent_option(kind, id, value)).collect()
        }
    }
}

/// `None` where a new qdisc gets the same by itself.
fn unsent_option(kind: Kind, id: u16, value: View) -> Option<String> {
    let unless = |default: Bytes, part: &str| (value.0 != default.0).then(|| part.to_string());
    match (kind, id) {
        (Kind::Tbf, TCA_TBF_PAD) | (Kind::Cake, TCA_CAKE_PAD) => None,
        (Kind::Htb, TCA_HTB_OFFLOAD) => Some("the hardware offload".into()),
        (Kind::Red, TCA_RED_EARLY_DROP_BLOCK | TCA_RED_MARK_BLOCK) => Some("the qevents".into()),
        (Kind::Fq, TCA_FQ_PRIOMAP) => unless(Bytes::default().words(&[FQ_BANDS]).raw(&FQ_PRIOMAP), "the priomap"),
        (Kind::Fq, TCA_FQ_WEIGHTS) => unless(Bytes::default().words(&FQ_WEIGHTS), "the weights"),
        (Kind::Fq, TCA_FQ_OFFLOAD_HORIZON) => unless(Bytes::default().words(&[0]), "the offload horizon"),
        _ => Some(format!("option {id}")),
    }
}
