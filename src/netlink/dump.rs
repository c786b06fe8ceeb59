//! Whole listings of qdiscs, classes and filters, from a kernel that gives them in pieces.

use std::collections::HashMap;

use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_DUMP};

use super::Link;
use super::attributes::View;
use super::options::TCA_OPTIONS;
use super::request::{filter_message, message};
use super::socket::{Failure, Socket};
use super::stab::TCA_STAB;
use super::stats::TCA_STATS2;
use crate::model::{FilterSlot, Handle};

const TCMSG: usize = 20;
pub const TCA_KIND: u16 = 1;
const TCA_STATS: u16 = 3;
const TCA_XSTATS: u16 = 4;
const TCA_PAD: u16 = 9;
const TCA_CHAIN: u16 = 11;
const TCA_HW_OFFLOAD: u16 = 12;
/// Stands for the table at which a u32 filter starts, whatever its handle.
const TC_U32_ROOT: u32 = 0xfff0_0000;

/// One message of a tc dump.
pub struct Record {
    pub index: u32,
    pub handle: Handle,
    pub parent: Handle,
    pub kind: String,
    info: u32,
    attributes: Vec<u8>,
}

impl Record {
    pub fn of(message: View) -> Self {
        let attributes = message.skip(TCMSG);
        Self {
            index: message.u32(4),
            handle: message.u32(8).into(),
            parent: message.u32(12).into(),
            kind: attributes.at(TCA_KIND).text(),
            info: message.u32(16),
            attributes: attributes.0.into(),
        }
    }

    pub fn attributes(&self) -> View<'_> {
        View(&self.attributes)
    }

    pub fn options(&self) -> View<'_> {
        self.attributes().at(TCA_OPTIONS)
    }

    /// Those beside the options that are neither read nor mere reports.
    pub fn unknown_attributes(&self) -> Vec<u16> {
        let known =
            [TCA_KIND, TCA_OPTIONS, TCA_STAB, TCA_CHAIN, TCA_STATS, TCA_STATS2, TCA_XSTATS, TCA_PAD, TCA_HW_OFFLOAD];
        self.attributes().others(&known)
    }

    /// A filter's place, given the minor of the class that holds it.
    pub fn slot(&self, class: u16) -> FilterSlot {
        FilterSlot { class, chain: self.attributes().at(TCA_CHAIN).u32(0), prio: (self.info >> 16) as u16 }
    }

    /// A filter's EtherType.
    pub fn protocol(&self) -> u16 {
        u16::from_be(self.info as u16)
    }
}

/// What a device's tree is read from, beside its qdiscs.
pub trait Listings {
    /// Of one qdisc: a dump of all a device's classes ends, with no error, at a netem with no child.
    fn classes(&mut self, index: u32, qdisc: Handle) -> Result<Vec<Record>, Failure>;

    /// A failure leaves in `records` those that came before it.
    fn filters(&mut self, index: u32, parent: Handle, records: &mut Vec<Record>) -> Result<(), Failure>;

    /// The handle of the table at which the u32 filter that `header` opens starts its search.
    fn u32_root(&mut self, parent: Handle, header: &Record) -> Result<Handle, Failure>;
}

impl Listings for Socket {
    fn classes(&mut self, index: u32, qdisc: Handle) -> Result<Vec<Record>, Failure> {
        self.dump_tc(libc::RTM_GETTCLASS, index, qdisc)
    }

    fn filters(&mut self, index: u32, parent: Handle, records: &mut Vec<Record>) -> Result<(), Failure> {
        let request = message(index, parent, 0, 0, Vec::new());
        self.exchange(libc::RTM_GETTFILTER, NLM_F_DUMP, &request.0, |reply| records.push(Record::of(reply))).map(drop)
    }

    fn u32_root(&mut self, parent: Handle, header: &Record) -> Result<Handle, Failure> {
        let request = filter_message(header.index, parent, header.slot(0), header.protocol(), TC_U32_ROOT, Some("u32"));
        let mut root = Handle::NONE;
        self.exchange(libc::RTM_GETTFILTER, NLM_F_ACK, &request.0, |reply| root = Record::of(reply).handle)?;
        Ok(root)
    }
}

impl Socket {
    pub(super) fn dump_tc(&mut self, kind: u16, index: u32, parent: Handle) -> Result<Vec<Record>, Failure> {
        self.dump(kind, &message(index, parent, 0, 0, Vec::new()).0, |reply| Some(Record::of(reply)))
    }

    /// By device index. `links` must be all devices, as the kernel lists every device's qdiscs.
    ///
    /// Linux 6 resumes this dump by counting devices from the oldest, so it skips some, and says
    /// nothing, when an older one is deleted meanwhile. Devices newer than `links` cannot do that to
    /// them, and each repeat uses up one of `links`, so this ends however busy the machine is.
    pub(super) fn qdiscs(&mut self, links: &[Link]) -> Result<HashMap<u32, Vec<Record>>, Failure> {
        let mut devices: HashMap<u32, Vec<Record>> = links.iter().map(|link| (link.index, Vec::new())).collect();
        loop {
            let records = self.dump_tc(libc::RTM_GETQDISC, 0, Handle::NONE)?;
            if devices.extract_if(|index, _| !self.has_device(*index)).count() == 0 {
                for record in records {
                    devices.entry(record.index).and_modify(|qdiscs| qdiscs.push(record));
                }
                return Ok(devices);
            }
        }
    }
}
