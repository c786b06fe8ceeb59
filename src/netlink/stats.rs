//! Counters of qdiscs and classes.

use std::collections::HashMap;

use super::dump::Record;
use super::socket::{Failure, Socket};
use crate::model::Handle;

const TCA_STATS2: u16 = 7;
const TCA_STATS_BASIC: u16 = 1;
const TCA_STATS_QUEUE: u16 = 3;
const TCA_STATS_PKT64: u16 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub bytes: u64,
    pub packets: u64,
    pub drops: u64,
    pub backlog_bytes: u64,
    pub backlog_packets: u64,
}

#[derive(Debug, Default)]
pub struct DeviceCounters {
    pub classes: HashMap<Handle, Counters>,
    /// By the class that each hangs from, or `Handle::ROOT`.
    pub qdiscs: HashMap<Handle, Counters>,
}

fn decode(record: &Record) -> Counters {
    let stats = record.attributes.at(TCA_STATS2);
    let (basic, queue) = (stats.at(TCA_STATS_BASIC), stats.at(TCA_STATS_QUEUE));
    Counters {
        bytes: basic.u64(0),
        packets: stats.get(TCA_STATS_PKT64).map_or(basic.u32(8).into(), |packets| packets.u64(0)),
        backlog_packets: queue.u32(0).into(),
        backlog_bytes: queue.u32(4).into(),
        drops: queue.u32(8).into(),
    }
}

impl Socket {
    /// Needs no privilege.
    pub fn counters(&mut self, index: u32) -> Result<DeviceCounters, Failure> {
        let classes =
            self.dump_tc(libc::RTM_GETTCLASS, index, Handle::NONE, |record| Some((record.handle, decode(&record))))?;
        let qdiscs = self.dump_tc(libc::RTM_GETQDISC, 0, Handle::NONE, |record| {
            (record.index == index).then(|| (record.parent, decode(&record)))
        })?;
        Ok(DeviceCounters { classes: classes.into_iter().collect(), qdiscs: qdiscs.into_iter().collect() })
    }
}
