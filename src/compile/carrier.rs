//! How a packet's class gets from the firewall to the scheduler.

use crate::diagnostic::{Code, Diagnostics};
use crate::matching::Field;
use crate::model::{Direction, Features, Kind};
use crate::policy::{Policy, Section};

/// Neither, where every packet is of one class.
#[derive(Clone, Copy, Default)]
pub struct Carrier {
    pub priority: bool,
    /// A download's travels in its connection's mark.
    pub mark: bool,
    /// An uplink's connections are tracked for its sake, and their marks show their first packet's class.
    pub noted: bool,
}

impl Carrier {
    /// `vlan` is one whose 802.1p bits follow the priority of the section's packets.
    pub fn of(
        policy: &Policy,
        section: &Section,
        vlan: Option<&str>,
        features: &Features,
        problems: &mut Diagnostics,
    ) -> Self {
        if !section.classifies() || section.direction == Direction::Downlink {
            return Self { mark: section.classifies(), ..Self::default() };
        }
        if let Some(vlan) = vlan.filter(|_| !features.fw) {
            let message = format!(
                "this kernel has no fw classifier, so classes would erase the 802.1p priorities that `{vlan}` maps"
            );
            problems.error(Code::Neighbour, section.span, message, "load the `cls_fw` module, or write no classes");
        }
        let priority = !features.fw || (vlan.is_none() && !has_bands(section));
        // A policy that names a mark means others to see it.
        let names_mark = section.leaves().any(|(_, class)| class.mark.is_some() && !class.matches.is_empty());
        let is_alone = !policy.section(Direction::Downlink).is_some_and(Section::classifies);
        let takes_marked = section.leaves().any(|(_, class)| class.takes_marked.is_some());
        let noted = policy.conntrack && is_alone && !takes_marked && needs_whole_packets(section);
        Self { priority, mark: !priority || names_mark, noted }
    }

    /// Whether an fw filter reads the class from the mark.
    pub fn is_filtered(self) -> bool {
        self.mark && !self.priority
    }

    pub fn uses_marks(self) -> bool {
        self.mark || self.noted
    }
}

/// pfifo_fast chooses its band by the priority.
pub fn has_bands(section: &Section) -> bool {
    section.leaves().any(|(_, class)| class.queue.kind == Some(Kind::PfifoFast))
}

/// Tracking puts fragments together, which could otherwise be told different classes.
fn needs_whole_packets(section: &Section) -> bool {
    let mut fields = section.choices().flat_map(|choice| choice.case.tests()).map(|(field, _)| field);
    fields.any(|field| field == Field::Length || !field.facts().protocols.is_empty())
}
