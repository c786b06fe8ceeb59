//! Cases as sets of packets: what two share, and what is left of one without another.

use ipnet::IpNet;

use crate::policy::{Case, Family, Range};

const EVERY_NUMBER: Range = Range { low: 0, high: u16::MAX };
const DSCP_VALUES: u8 = 64;

pub fn of_family(family: Family) -> Case {
    Case { family: Some(family), ..Case::default() }
}

pub fn of_address(network: IpNet, is_source: bool) -> Case {
    let (mut case, narrowed) = (of_family(Family::of(network)), Some(network.trunc()).filter(|n| n.prefix_len() > 0));
    *(if is_source { &mut case.src } else { &mut case.dst }) = narrowed;
    case
}

/// Sorted, with ranges that touch joined. Every port is no test at all.
pub fn port_set(mut ranges: Vec<Range>) -> Vec<Range> {
    ranges.sort();
    let ranges = crate::policy::joined(ranges);
    if ranges == [EVERY_NUMBER] { Vec::new() } else { ranges }
}

fn overlap(a: &Range, b: &Range) -> Option<Range> {
    Some(Range { low: a.low.max(b.low), high: a.high.min(b.high) }).filter(|range| range.low <= range.high)
}

/// The numbers in none of the sorted `ranges`.
pub fn gaps(ranges: &[Range]) -> Vec<Range> {
    let starts = [Some(0)].into_iter().chain(ranges.iter().map(|range| range.high.checked_add(1)));
    let ends = ranges.iter().map(|range| range.low.checked_sub(1)).chain([Some(u16::MAX)]);
    let gaps = starts.zip(ends).filter_map(|(low, high)| Some(Range { low: low?, high: high? }));
    gaps.filter(|gap| gap.low <= gap.high).collect()
}

/// `None` where no packet is in both.
pub fn both(a: &Case, b: &Case) -> Option<Case> {
    fn meet<T: Clone>(a: &Option<T>, b: &Option<T>, shared: impl Fn(&T, &T) -> Option<T>) -> Option<Option<T>> {
        match (a, b) {
            (Some(a), Some(b)) => shared(a, b).map(Some),
            _ => Some(a.as_ref().or(b.as_ref()).cloned()),
        }
    }
    fn same<T: Clone + PartialEq>(a: &T, b: &T) -> Option<T> {
        (a == b).then(|| a.clone())
    }
    let narrower = |a: &IpNet, b: &IpNet| if a.contains(b) { Some(*b) } else { b.contains(a).then_some(*a) };
    let ports = |a: &[Range], b: &[Range]| match (a, b) {
        ([], only) | (only, []) => Some(only.to_vec()),
        _ => Some(a.iter().flat_map(|a| b.iter().filter_map(move |b| overlap(a, b))).collect::<Vec<_>>())
            .filter(|shared| !shared.is_empty()),
    };
    Some(Case {
        family: meet(&a.family, &b.family, same)?,
        proto: meet(&a.proto, &b.proto, same)?,
        src: meet(&a.src, &b.src, narrower)?,
        dst: meet(&a.dst, &b.dst, narrower)?,
        sport: ports(&a.sport, &b.sport)?,
        dport: ports(&a.dport, &b.dport)?,
        from: meet(&a.from, &b.from, same)?,
        to: meet(&a.to, &b.to, same)?,
        user: meet(&a.user, &b.user, same)?,
        dscp: meet(&a.dscp, &b.dscp, same)?,
        length: meet(&a.length, &b.length, overlap)?,
        tcp: meet(&a.tcp, &b.tcp, same)?,
        conn_bytes: meet(&a.conn_bytes, &b.conn_bytes, |a, b| Some(*a.max(b)))?,
    })
}

/// Each of `a` with each of `b`.
pub fn product(a: &[Case], b: &[Case]) -> Vec<Case> {
    a.iter().flat_map(|a| b.iter().filter_map(move |b| both(a, b))).collect()
}

/// The packets of `whole` that are not in `part`; `None` where no policy can name them, as with
/// "every protocol but TCP".
pub fn without(whole: &Case, part: &Case) -> Option<Vec<Case>> {
    let Some(shared) = both(whole, part) else { return Some(vec![whole.clone()]) };
    let plain = |case: &Case| {
        (case.family, case.proto, case.user, case.tcp, case.conn_bytes, case.from.clone(), case.to.clone())
    };
    if plain(&shared) != plain(whole) {
        return None;
    }
    let any = Case::default;
    let other_networks = |network: Option<IpNet>, is_source| -> Vec<Case> {
        let sibling = |own: IpNet| own.supernet()?.subnets(own.prefix_len()).ok()?.find(|half| *half != own);
        let siblings = std::iter::successors(network, IpNet::supernet).filter_map(sibling);
        siblings.map(|sibling| of_address(sibling, is_source)).collect()
    };
    let other_ports = |ports: &[Range]| Some(gaps(ports)).filter(|gaps| !ports.is_empty() && !gaps.is_empty());
    let lengths = shared.length.iter().flat_map(|length| gaps(&[*length]));
    let dscps = shared.dscp.iter().flat_map(|own| (0..DSCP_VALUES).filter(move |dscp| dscp != own));
    // Key by key, what lies inside `part` and what lies outside; those with many pieces come last.
    let keys: [(Case, Vec<Case>); 6] = [
        (
            Case { dport: shared.dport.clone(), ..any() },
            Vec::from_iter(other_ports(&shared.dport).map(|dport| Case { dport, ..any() })),
        ),
        (
            Case { sport: shared.sport.clone(), ..any() },
            Vec::from_iter(other_ports(&shared.sport).map(|sport| Case { sport, ..any() })),
        ),
        (
            Case { length: shared.length, ..any() },
            lengths.map(|length| Case { length: Some(length), ..any() }).collect(),
        ),
        (Case { src: shared.src, ..any() }, other_networks(shared.src, true)),
        (Case { dst: shared.dst, ..any() }, other_networks(shared.dst, false)),
        (Case { dscp: shared.dscp, ..any() }, dscps.map(|dscp| Case { dscp: Some(dscp), ..any() }).collect()),
    ];
    let (mut pieces, mut rest) = (Vec::new(), whole.clone());
    for (inside, outside) in keys {
        pieces.extend(outside.iter().filter_map(|outside| both(&rest, outside)));
        rest = both(&rest, &inside)?;
    }
    Some(pieces)
}
