//! Traffic that the rules cannot see, as far as the interface's place among the others tells.

use crate::diagnostic::{Code, Diagnostics};
use crate::model::{Direction, Features, FirewallKind, LinkFacts};
use crate::policy::{Policy, Section};

/// Only nftables has rules for frames that cross a bridge.
pub fn can_see_frames(policy: &Policy, features: &Features) -> bool {
    features.nft && policy.firewall.is_none_or(|named| named.value == FirewallKind::Nftables)
}

pub fn check(policy: &Policy, name: &str, link: &LinkFacts, features: &Features, problems: &mut Diagnostics) {
    for section in policy.sections.iter().filter(|section| Section::classifies(section)) {
        if let Some(ppp) = link.pppoe.first() {
            let message = format!(
                "`{name}` carries PPPoE, so the firewall never sees its name, and no packet would find its class"
            );
            let fix = format!("name the PPP device, `interface: {ppp}`, and count the framing with `link`");
            problems.error(Code::Interface, section.span, message, fix);
        }
        let fix = match section.direction {
            _ if link.bridge_ports.is_empty() => continue,
            Direction::Uplink if can_see_frames(policy, features) => continue,
            Direction::Uplink => "install nftables, and leave `firewall` out or write `firewall: nftables`",
            Direction::Downlink => "shape those as the `uplink` of the port that they leave by",
        };
        let message = format!(
            "`{name}` is in a bridge, and on its {} the frames that cross that bridge all go to the default class",
            section.direction
        );
        problems.warn(Code::Fallback, section.span, message, fix);
    }
}
