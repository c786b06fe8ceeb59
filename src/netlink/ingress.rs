//! What other software's ingress filters do with the packets that they match.

use super::action::{TCA_ACT_KIND, TCA_ACT_OPTIONS};
use super::attributes::View;
use super::dump::{Record, TCA_CHAIN};
use super::options::TCA_OPTIONS;
use super::socket::{Failure, Socket};
use crate::model::Handle;

const TC_ACT_UNSPEC: u32 = u32::MAX;
const TC_ACT_SHOT: u32 = 2;
const TCA_U32_LINK: u16 = 3;
const TCA_U32_SEL: u16 = 5;
const TCA_POLICE_RESULT: u16 = 5;
/// The place of `action` in the `tc_gen` fields that open an action's struct.
const CONTROL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    /// They go on to the next filter, or are dropped.
    Passed,
    /// No later filter sees them.
    Taken,
    /// A program, or an action that qosctl cannot read, decides.
    Unknown,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IngressFilter {
    pub prio: u16,
    pub kind: String,
    pub fate: Fate,
}

impl Socket {
    /// The first chain's entries. Needs no privilege.
    pub fn ingress_filters(&mut self, index: u32) -> Result<Vec<IngressFilter>, Failure> {
        self.dump_tc(libc::RTM_GETTFILTER, index, Handle::INGRESS_FILTERS, |record| {
            let is_entry = record.handle != Handle::NONE && record.attributes.at(TCA_CHAIN).u32(0) == 0;
            is_entry.then(|| IngressFilter { prio: (record.info >> 16) as u16, fate: fate(&record), kind: record.kind })
        })
    }
}

fn fate(filter: &Record) -> Fate {
    let options = filter.attributes.at(TCA_OPTIONS);
    let actions = match filter.kind.as_str() {
        // A hash table, or a link to one, decides nothing.
        "u32" if options.get(TCA_U32_SEL).is_none() || options.get(TCA_U32_LINK).is_some() => return Fate::Passed,
        "u32" => 7,
        "fw" => 4,
        "flower" | "basic" => 3,
        "matchall" => 2,
        _ => return Fate::Unknown,
    };
    // A match ends the search, unless the last action says `continue`.
    match options.at(actions).attributes().last().map(|(_, action)| control(action)) {
        Some(Some(TC_ACT_UNSPEC | TC_ACT_SHOT)) => Fate::Passed,
        Some(None) => Fate::Unknown,
        _ => Fate::Taken,
    }
}

fn control(action: View) -> Option<u32> {
    let options = action.at(TCA_ACT_OPTIONS);
    let parameters = match action.at(TCA_ACT_KIND).text().as_str() {
        "police" => return Some(options.at(TCA_POLICE_RESULT).u32(0)),
        "connmark" | "csum" => 1,
        "gact" | "mirred" | "skbedit" | "vlan" | "sample" => 2,
        "ctinfo" => 3,
        _ => return None,
    };
    Some(options.at(parameters).u32(CONTROL))
}
