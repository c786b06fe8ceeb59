//! One entry of a `match` list.

use ipnet::IpNet;

use super::match_values::{
    Proto, name_of, parse_dscp, parse_family, parse_network, parse_ports, parse_proto, parse_range, parse_tcp,
    parse_user, show_network, show_proto,
};
use super::reader::{Fields, Reader, size};
use super::vocabulary::{DSCP_NAMES, PROTOCOLS_WITH_PORTS, TCP, UDP};
use super::yaml::Node;
use super::{Case, Family, Match, Range, TcpKind, check_interface_name};
use crate::diagnostic::Code;
use crate::model::Direction;
use crate::units::UnitError;

pub const KEYS: &[&str] = &[
    "proto",
    "src",
    "dst",
    "host",
    "sport",
    "dport",
    "port",
    "family",
    "from",
    "user",
    "dscp",
    "length",
    "tcp",
    "conn_bytes",
];
const UPLINK_ONLY: &[&str] = &["from", "user", "dscp", "length", "tcp"];
const MOST_CASES: usize = 500_000;

/// An entry's keys, each with its values sorted; empty where the key is absent.
#[derive(Clone, Default)]
struct Entry {
    proto: Vec<Proto>,
    src: Vec<IpNet>,
    dst: Vec<IpNet>,
    host: Vec<IpNet>,
    sport: Vec<Range>,
    dport: Vec<Range>,
    port: Vec<Range>,
    family: Vec<Family>,
    from: Vec<String>,
    user: Vec<u32>,
    dscp: Vec<u8>,
    length: Vec<Range>,
    tcp: Vec<TcpKind>,
    conn_bytes: Vec<u64>,
}

pub fn read(node: &Node, direction: Direction, reader: &mut Reader) -> Option<Match> {
    let errors_before = reader.problems.errors();
    let fields = reader.fields(node, "a `match` entry", KEYS)?;
    let entry = Entry::read(fields, reader);
    for key in UPLINK_ONLY.iter().filter_map(|key| fields.entry(key)).filter(|_| direction == Direction::Downlink) {
        let message = format!("`{}` cannot classify downloads, which are queued by their connection's mark", key.key);
        reader.problems.error(
            Code::WrongDirection,
            key.span,
            message,
            "match on addresses, ports or the protocol here",
        );
    }
    entry.check_families(fields, reader);
    entry.check_protocols(fields, reader);
    if reader.problems.errors() > errors_before {
        return None;
    }

    let cases = entry.cases(MOST_CASES.saturating_sub(reader.cases));
    reader.cases += cases.as_ref().map_or(0, Vec::len);
    match cases {
        None => reader.refuse(
            Code::Limit,
            node.span,
            format!("the lists multiply to more than {MOST_CASES} combinations"),
            "use prefixes or ranges instead of long lists",
        ),
        Some(cases) if cases.is_empty() => reader.refuse(
            Code::ImpossibleMatch,
            node.span,
            "no packet can satisfy all of these keys",
            "split them over two entries",
        ),
        Some(cases) => Some(Match { span: node.span, text: entry.text(), cases }),
    }
}

fn list<T: Ord>(
    fields: Fields,
    key: &str,
    reader: &mut Reader,
    parse: impl Fn(&str) -> Result<T, UnitError>,
) -> Vec<T> {
    let mut values: Vec<T> =
        fields.get(key).map_or(Vec::new(), |node| reader.values(node, parse)).into_iter().map(|at| at.value).collect();
    values.sort();
    values.dedup();
    values
}

fn networks(fields: Fields, key: &str, reader: &mut Reader) -> Vec<IpNet> {
    let mut networks = list(fields, key, reader, parse_network);
    for network in networks.iter_mut().filter(|network| **network != network.trunc()) {
        let message = format!("{network} has host bits set, and matches all of {}", network.trunc());
        let fix = format!("write `{}` for the network, or `{}` for the host", network.trunc(), network.addr());
        reader.problems.warn(Code::BadValue, fields.get(key).map_or(fields.span, |node| node.span), message, fix);
        *network = network.trunc();
    }
    networks
}

/// Joins sorted ranges that overlap or touch.
pub fn joined(mut ranges: Vec<Range>) -> Vec<Range> {
    ranges.dedup_by(|next, kept| {
        let touches = next.low <= kept.high.saturating_add(1);
        if touches {
            kept.high = kept.high.max(next.high);
        }
        touches
    });
    ranges
}

impl Entry {
    fn read(fields: Fields, reader: &mut Reader) -> Self {
        let names = reader.names;
        let mut ports = |key| joined(list(fields, key, reader, |text| parse_ports(text, names)));
        Self {
            sport: ports("sport"),
            dport: ports("dport"),
            port: ports("port"),
            proto: list(fields, "proto", reader, parse_proto),
            src: networks(fields, "src", reader),
            dst: networks(fields, "dst", reader),
            host: networks(fields, "host", reader),
            family: list(fields, "family", reader, parse_family),
            from: list(fields, "from", reader, check_interface_name),
            user: list(fields, "user", reader, |text| parse_user(text, names)),
            dscp: list(fields, "dscp", reader, parse_dscp),
            length: joined(list(fields, "length", reader, parse_range)),
            tcp: list(fields, "tcp", reader, parse_tcp),
            conn_bytes: list(fields, "conn_bytes", reader, size(1..=i64::MAX as u64)),
        }
    }

    fn check_families(&self, fields: Fields, reader: &mut Reader) {
        let families = |networks: &[IpNet]| networks.iter().map(|network| Family::of(*network)).collect::<Vec<_>>();
        let keys = [
            ("family", self.family.clone()),
            ("src", families(&self.src)),
            ("dst", families(&self.dst)),
            ("host", families(&self.host)),
        ];
        for (key, wanted) in &keys[1..] {
            let conflict = keys.iter().find_map(|(other, allowed)| {
                Some((other, wanted.iter().find(|family| !allowed.is_empty() && !allowed.contains(family))?))
            });
            if let (Some((other, family)), Some(node)) = (conflict, fields.get(key)) {
                let message = format!(
                    "`{key}` has an {0} address, and `{other}` rules {0} out",
                    family.name().replace("ip", "IP")
                );
                reader.problems.error(Code::Family, node.span, message, "write one entry for each family");
                return;
            }
        }
    }

    fn check_protocols(&self, fields: Fields, reader: &mut Reader) {
        let rules: [(&[&str], &[u8], &str); 2] =
            [(&["sport", "dport", "port"], &PROTOCOLS_WITH_PORTS, "has no ports"), (&["tcp"], &[TCP], "is not TCP")];
        for (keys, allowed, reason) in rules {
            let misfit =
                self.proto.iter().find(|proto| !matches!(proto, Proto::Number(number) if allowed.contains(number)));
            if let (Some(proto), Some(entry)) = (misfit, keys.iter().find_map(|key| fields.entry(key))) {
                let message = format!("`{}` cannot hold for {}, which {reason}", entry.key, show_proto(*proto));
                reader.problems.error(
                    Code::ImpossibleMatch,
                    entry.span,
                    message,
                    "give that protocol an entry of its own",
                );
            }
        }
    }

    /// `None` if there would be more than `most`.
    fn cases(&self, most: usize) -> Option<Vec<Case>> {
        let has_ports = !(self.sport.is_empty() && self.dport.is_empty() && self.port.is_empty());
        let protos = match self.proto.as_slice() {
            [] if !self.tcp.is_empty() => &[Proto::Number(TCP)][..],
            [] if has_ports => &[Proto::Number(TCP), Proto::Number(UDP)],
            protos => protos,
        };
        let protos: Vec<(u8, Option<Family>)> = protos
            .iter()
            .flat_map(|proto| match proto {
                Proto::Icmp => Family::BOTH.map(|family| (family.icmp(), Some(family))).to_vec(),
                Proto::Number(number) => vec![(*number, None)],
            })
            .collect();
        let either_host: Vec<(IpNet, bool)> =
            self.host.iter().flat_map(|host| [(*host, true), (*host, false)]).collect();
        let either_port = if self.port.is_empty() { &[][..] } else { &[true, false] };

        let mut product = Product {
            cases: vec![Case { sport: self.sport.clone(), dport: self.dport.clone(), ..Case::default() }],
            most,
        };
        product.times(&protos, |case, (proto, family)| {
            case.family = *family;
            set(&mut case.proto, proto)
        })?;
        product.times(if self.family.len() == 1 { &self.family[..] } else { &[] }, |case, family| {
            narrow_family(case, *family)
        })?;
        product.times(&self.src, |case, network| narrow_address(case, *network, true))?;
        product.times(&self.dst, |case, network| narrow_address(case, *network, false))?;
        product.times(&either_host, |case, (network, is_source)| narrow_address(case, *network, *is_source))?;
        product.times(either_port, |case, is_source| {
            narrow_ports(if *is_source { &mut case.sport } else { &mut case.dport }, &self.port)
        })?;
        product.times(&self.from, |case, name| set(&mut case.from, name))?;
        product.times(&self.user, |case, user| set(&mut case.user, user))?;
        product.times(&self.dscp, |case, dscp| set(&mut case.dscp, dscp))?;
        product.times(&self.length, |case, length| set(&mut case.length, length))?;
        product.times(&self.tcp, |case, kind| set(&mut case.tcp, kind))?;
        product.times(&self.conn_bytes, |case, bytes| set(&mut case.conn_bytes, bytes))?;
        Some(product.cases)
    }

    fn text(&self) -> String {
        fn key<T>(name: &str, values: &[T], show: impl Fn(&T) -> String) -> Option<String> {
            match values {
                [] => None,
                [only] => Some(format!("{name}: {}", show(only))),
                _ => Some(format!("{name}: [{}]", values.iter().map(show).collect::<Vec<_>>().join(", "))),
            }
        }
        let (network, range) = (|network: &IpNet| show_network(*network), |range: &Range| range.show('-'));
        let keys = [
            key("family", &self.family, |family| family.name().into()),
            key("proto", &self.proto, |proto| show_proto(*proto)),
            key("src", &self.src, network),
            key("dst", &self.dst, network),
            key("host", &self.host, network),
            key("sport", &self.sport, range),
            key("dport", &self.dport, range),
            key("port", &self.port, range),
            key("from", &self.from, String::clone),
            key("user", &self.user, u32::to_string),
            key("dscp", &self.dscp, |dscp| name_of(*dscp, DSCP_NAMES)),
            key("length", &self.length, range),
            key("tcp", &self.tcp, |kind| if *kind == TcpKind::Syn { "syn" } else { "ack" }.into()),
            key("conn_bytes", &self.conn_bytes, |bytes| crate::units::size_literal(*bytes)),
        ];
        format!("{{{}}}", keys.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

struct Product {
    cases: Vec<Case>,
    most: usize,
}

impl Product {
    /// Splits each case by `values`, dropping those that `narrow` finds impossible.
    fn times<T>(&mut self, values: &[T], narrow: impl Fn(&mut Case, &T) -> bool) -> Option<()> {
        if self.cases.len().saturating_mul(values.len()) > self.most {
            return None;
        }
        if !values.is_empty() {
            let pairs = self.cases.iter().flat_map(|case| values.iter().map(move |value| (case.clone(), value)));
            self.cases = pairs.filter_map(|(mut case, value)| narrow(&mut case, value).then_some(case)).collect();
            self.cases.shrink_to_fit();
        }
        Some(())
    }
}

fn set<T: Clone>(field: &mut Option<T>, value: &T) -> bool {
    *field = Some(value.clone());
    true
}

fn narrow_family(case: &mut Case, family: Family) -> bool {
    *case.family.get_or_insert(family) == family
}

fn narrow_address(case: &mut Case, network: IpNet, is_source: bool) -> bool {
    let field = if is_source { &mut case.src } else { &mut case.dst };
    match *field {
        Some(earlier) if network.contains(&earlier) => {}
        Some(earlier) if !earlier.contains(&network) => return false,
        _ => *field = Some(network).filter(|network| network.prefix_len() > 0),
    }
    narrow_family(case, Family::of(network))
}

fn narrow_ports(ports: &mut Vec<Range>, allowed: &[Range]) -> bool {
    let overlaps = |a: &Range| {
        allowed.iter().map(|b| Range { low: a.low.max(b.low), high: a.high.min(b.high) }).collect::<Vec<_>>()
    };
    *ports = if ports.is_empty() {
        allowed.to_vec()
    } else {
        ports.iter().flat_map(overlaps).filter(|range| range.low <= range.high).collect()
    };
    !ports.is_empty()
}
