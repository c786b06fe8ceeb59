//! Puts qosctl's rules for IPv4 and IPv6 back together, keeping each family's order.

use std::collections::HashMap;

use crate::policy::{Case, Family, TcpKind};

/// One step of the first-match order, with no case where the class takes what the user marked.
#[derive(Clone)]
pub struct Step {
    pub minor: u16,
    pub case: Option<Case>,
}

/// nftables needs a rule for each family to test a DSCP or a bare acknowledgement.
pub fn join(mut steps: Vec<Step>) -> Vec<Step> {
    steps.dedup_by(|second, first| {
        let (Some(v4), Some(v6)) = (&mut first.case, &second.case) else { return false };
        let is_split = v4.family == Some(Family::V4) && (v4.dscp.is_some() || v4.tcp == Some(TcpKind::Ack));
        let is_pair = is_split && first.minor == second.minor && *v6 == Case { family: Some(Family::V6), ..v4.clone() };
        v4.family = v4.family.filter(|_| !is_pair);
        is_pair
    });
    steps
}

/// iptables has a table for each family. A rule that is in both is for either.
pub fn zip(v4: &[Step], v6: &[Step]) -> Vec<Step> {
    let is_familyless = |step: &Step| step.case.as_ref().is_none_or(|case| case.family.is_none());
    let mut candidates: HashMap<u16, Vec<usize>> = HashMap::new();
    for (at, step) in v6.iter().enumerate().filter(|(_, step)| is_familyless(step)) {
        candidates.entry(step.minor).or_default().push(at);
    }
    let (mut steps, mut next_v4, mut next_v6) = (Vec::new(), 0, 0);
    for (at, step) in v4.iter().enumerate() {
        let mut twins = candidates.get(&step.minor).into_iter().flatten().copied();
        if let Some(twin) = twins.find(|twin| *twin >= next_v6 && v6[*twin].case == step.case) {
            steps.extend(interleave(&v4[next_v4..at], &v6[next_v6..twin]));
            steps.push(step.clone());
            (next_v4, next_v6) = (at + 1, twin + 1);
        }
    }
    steps.extend(interleave(&v4[next_v4..], &v6[next_v6..]));
    steps
}

/// Any order of the two compiles alike, so this one keeps together what one entry could say.
fn interleave(v4: &[Step], v6: &[Step]) -> Vec<Step> {
    let narrowed = |steps: &[Step], family| -> Vec<Step> {
        let narrow = |case| Case { family: Some(family), ..case };
        steps.iter().map(|step| Step { case: step.case.clone().map(narrow), ..*step }).collect()
    };
    let outline = |step: &Step| {
        let bare = |case: Case| {
            let proto = case.proto.filter(|proto| Some(*proto) != case.family.map(Family::icmp));
            (case.src.or(case.dst).is_some(), Case { family: None, src: None, dst: None, proto, ..case })
        };
        (step.minor, step.case.clone().map(bare))
    };
    let (v4, v6) = (narrowed(v4, Family::V4), narrowed(v6, Family::V6));
    let (mut steps, mut rest) = (Vec::new(), &v6[..]);
    for alike in v4.chunk_by(|a, b| outline(a) == outline(b)) {
        let is_alike = |step: &Step| step.minor == alike[0].minor && outline(step) == outline(&alike[0]);
        let (before, after) = rest.split_at(rest.iter().position(is_alike).unwrap_or(0));
        let (partners, after) = after.split_at(after.iter().take_while(|step| is_alike(step)).count());
        steps.extend([before, alike, partners].concat());
        rest = after;
    }
    steps.extend_from_slice(rest);
    steps
}
