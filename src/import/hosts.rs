//! Recognises the classes that `per_host` made.

use ipnet::IpNet;

use super::draft::{ClassDraft, Hosts};
use crate::matching::syntax::{self, parse_network, show_network};
use crate::matching::{Case, Family, Field};
use crate::model::Direction;

/// Turns children that are one address each, and otherwise alike, into `per_host`.
pub fn fold(class: &mut ClassDraft, direction: Direction) {
    let Some(first) = class.children.first() else { return };
    let queue = |class: &ClassDraft| class.queue.as_ref().map(|queue| (queue.live.clone(), queue.hash_keys));
    let end = if direction == Direction::Uplink { Field::Src } else { Field::Dst };
    let address = |child: &ClassDraft| {
        let network = match &child.cases[..] {
            [case] => syntax::network(case.family()?, *case.required(end)?.intervals().first()?)?,
            // An earlier class takes this host, so no set holds it.
            [] => parse_network(child.name.strip_prefix(&class.name)?.strip_prefix('/')?).ok()?,
            _ => return None,
        };
        let is_host = child.cases.iter().all(|case| *case == Case::of_network(end, network))
            && (!child.is_named || child.name == format!("{}/{}", class.name, show_network(network)))
            && (child.shape, child.rate, queue(child)) == (first.shape, first.rate, queue(first));
        is_host.then_some(network)
    };
    let Some(hosts) = class.children.iter().map(address).collect::<Option<Vec<IpNet>>>() else { return };

    // Beside an IPv6 network, `prefix` is that network's.
    let prefix = hosts
        .iter()
        .max()
        .map(|host| host.prefix_len())
        .filter(|_| hosts.iter().any(|host| host.prefix_len() < host.max_prefix_len()));
    let has_ipv6 = hosts.iter().any(|host| Family::of(*host) == Family::V6);
    let length =
        |host: &IpNet| prefix.filter(|_| Family::of(*host) == Family::V6 || !has_ipv6).unwrap_or(host.max_prefix_len());
    if hosts.iter().any(|host| host.prefix_len() != length(host)) {
        return;
    }
    let networks = hosts.chunk_by(|a, b| a < b).flat_map(|ascending| IpNet::aggregate(&ascending.to_vec())).collect();
    class.hosts = Some(Hosts { networks, prefix, count: hosts.len() as u64 });
    class.children.truncate(1);
    class.children[0].name = format!("{}/{}", class.name, show_network(hosts[0]));
    class.children[0].cases.clear();
}
