//! How a packet's class gets from the firewall to the scheduler.

use super::frames::split;
use crate::diagnostic::{Code, Diagnostics};
use crate::matching::Field;
use crate::model::{Features, Kind, LinkFacts};
use crate::policy::{Policy, Section};

/// None, where every packet is of one class.
#[derive(Clone, Copy, Default)]
pub struct Carrier {
    pub priority: bool,
    /// A redirected download's travels in its connection's mark.
    pub mark: bool,
    /// An uplink's connections are tracked for its sake, and their marks show their first packet's class.
    pub noted: bool,
    /// Filters go by the frame, for the packets that arrive with neither.
    pub frames: bool,
    /// They do not only stand in, and so must hold every entry.
    pub frames_alone: bool,
    /// A directory, and no rule, gives subscribers' packets their priority.
    pub directory: bool,
}

impl Carrier {
    /// `links` are those that the section's packets leave by.
    pub fn of(
        policy: &Policy,
        section: &Section,
        links: &[&LinkFacts],
        features: &Features,
        problems: &mut Diagnostics,
    ) -> Self {
        if !section.sorts_packets() {
            return Self::default();
        }
        let carrier = match section.is_redirected() {
            true => Self::of_redirected(policy, section, features, problems),
            false => Self::of_leaving(policy, section, links, features, problems),
        };
        if section.has_subscribers() { carrier.for_subscribers(section, features, problems) } else { carrier }
    }

    fn for_subscribers(self, section: &Section, features: &Features, problems: &mut Diagnostics) -> Self {
        let (obstacle, fix) = match () {
            _ if section.is_redirected() => ("downloads are queued on an ifb", "add `via` with the LAN's interface"),
            _ if !features.nf_tables => {
                ("nftables is not at hand, in the kernel or in this `--format`", "load `nf_tables`")
            }
            _ if self.frames_alone => ("`vlan` is tested on a bridge", "match by other keys"),
            _ if self.mark => ("classes travel as marks here", "write no `mark` or `pfifo_fast`, and map no 802.1p"),
            _ => return Self { directory: true, noted: false, frames: false, ..self },
        };
        let message =
            format!("{obstacle}, so the {}'s subscribers take rules instead of one look-up", section.direction);
        problems.warn(Code::Fallback, section.span, message, fix);
        self
    }

    fn of_leaving(
        policy: &Policy,
        section: &Section,
        links: &[&LinkFacts],
        features: &Features,
        problems: &mut Diagnostics,
    ) -> Self {
        let vlan = links.iter().find_map(|link| link.maps_priority.as_deref());
        if let Some(vlan) = vlan.filter(|_| !features.fw) {
            let message = format!(
                "this kernel has no fw classifier, so classes would erase the 802.1p priorities that `{vlan}` maps"
            );
            let fix = features.distribution.load(&["cls_fw"]) + ", or write no classes";
            problems.error(Code::Neighbour, section.span, message, fix);
        }
        let priority = !features.fw || (vlan.is_none() && !has_bands(section));
        // A policy that names a mark means others to see it.
        let names_mark = section.leaves().any(|(_, class)| class.mark.is_some() && !class.matches.is_empty());
        let is_alone =
            section.via.is_none() && !policy.sections.iter().any(|other| other.is_redirected() && other.classifies());
        let takes_marked = section.leaves().any(|(_, class)| class.takes_marked.is_some());
        let noted = policy.conntrack && is_alone && !takes_marked && needs_whole_packets(section);
        // Under `via`, a frame does not tell whether it is a download.
        let is_bridged = section.via.is_none() && links.iter().any(|link| !link.bridge_ports.is_empty());
        let frames_alone = is_bridged && section.test_of(|field| field == Field::Vlan).is_some();
        // The user's own marks leave no room for others that would pick a DSCP.
        let shows_dscp = takes_marked && section.sets_dscp();
        Self {
            priority,
            mark: !priority || names_mark || shows_dscp,
            noted,
            frames: is_bridged && features.bpf,
            frames_alone,
            directory: false,
        }
    }

    fn of_redirected(policy: &Policy, section: &Section, features: &Features, problems: &mut Diagnostics) -> Self {
        let can_restore = features.mark_restore.is_some() && features.skbedit && features.fw;
        let shows_all = || {
            section
                .choices()
                .flat_map(|choice| choice.case.tests())
                .all(|(field, _)| !split::is_hidden(field) || field.is_of_socket())
        };
        let mark =
            policy.conntrack && split::needs_connections(section) && (can_restore || !features.bpf || !shows_all());
        if let Some((entry, _)) = section.test_of(Field::is_of_socket).filter(|_| !mark) {
            let message = "`mirror` leaves this match out: this kernel cannot read a connection's mark at ingress";
            let fix = features.distribution.load(&["act_ctinfo", "act_skbedit", "cls_fw"]);
            problems.warn(Code::NotMirrored, entry.span, message, fix);
        }
        // With no filter for it, a mirror leaves out what tests each packet.
        Self {
            mark,
            frames: features.bpf,
            frames_alone: !mark && (features.bpf || !section.mirrored),
            ..Self::default()
        }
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
    section.test_of(|field| field == Field::Length || !field.facts().protocols.is_empty()).is_some()
}
