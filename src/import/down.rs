//! `down`, for a downlink that is a mirror in all but its classes' own figures.

use super::draft::{ClassDraft, SectionDraft};
use super::yaml;
use crate::units::rate_literal;

/// The uplink, with what each class's namesake has of its own.
pub fn with_downs(uplink: &SectionDraft, downlink: &SectionDraft) -> SectionDraft {
    uplink.refined_by(downlink, |up, down| {
        if down.unshaped {
            return;
        }
        let dscp = |class: &ClassDraft| class.keys.iter().find(|(key, _)| *key == "set_dscp").cloned();
        let mut pairs = Vec::new();
        if !down.has("tin") {
            pairs.push(("rate", rate_literal(down.rate)));
            pairs.extend((down.ceil != downlink.rate).then(|| ("ceil", rate_literal(down.ceil))));
        }
        pairs.extend((down.children.is_empty() && down.prio != up.prio).then(|| ("prio", down.prio.to_string())));
        let queue = yaml::queue(down.queue.as_ref());
        pairs.extend((queue != yaml::queue(up.queue.as_ref())).then_some(("qdisc", queue)));
        pairs.extend(dscp(down).filter(|own| Some(own) != dscp(up).as_ref()));
        if !pairs.is_empty() {
            up.give("down", yaml::mapping(&pairs));
        }
    })
}
