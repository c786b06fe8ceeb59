//! The values of match keys, to and from text.

use std::net::IpAddr;

use ipnet::IpNet;

use super::reader::{integer, word};
use super::vocabulary::{DSCP_NAMES, PROTOCOLS, SERVICES, SystemNames};
use super::{Family, Range, TcpKind};
use crate::units::UnitError;

pub const TCP_KINDS: &[(&str, TcpKind)] = &[("syn", TcpKind::Syn), ("ack", TcpKind::Ack)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proto {
    Icmp,
    Number(u8),
}

pub fn name_of(number: u8, names: &[(&str, u8)]) -> String {
    names.iter().find(|(_, known)| *known == number).map_or(number.to_string(), |(name, _)| name.to_string())
}

pub fn show_proto(proto: Proto) -> String {
    match proto {
        Proto::Icmp => "icmp".into(),
        Proto::Number(number) => name_of(number, PROTOCOLS),
    }
}

pub fn show_network(network: IpNet) -> String {
    if network.prefix_len() == network.max_prefix_len() { network.addr().to_string() } else { network.to_string() }
}

fn is_numeric(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

pub fn parse_network(text: &str) -> Result<IpNet, UnitError> {
    let text = text.trim();
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
        UnitError::new(
            format!("`{text}` is not an address or a prefix"),
            "write it like `10.0.0.3`, `10.0.8.0/24` or `\"fd00::/64\"`; names are not looked up",
        )
    })
}

pub fn parse_proto(text: &str) -> Result<Proto, UnitError> {
    if is_numeric(text) {
        return Ok(Proto::Number(integer(1..=255)(text)? as u8));
    }
    let names: Vec<_> = [("icmp", Proto::Icmp)]
        .into_iter()
        .chain(PROTOCOLS.iter().map(|(name, number)| (*name, Proto::Number(*number))))
        .collect();
    word(text, "protocol", &names)
}

pub fn parse_family(text: &str) -> Result<Family, UnitError> {
    word(text, "address family", &Family::BOTH.map(|family| (family.name(), family)))
}

pub fn parse_tcp(text: &str) -> Result<TcpKind, UnitError> {
    word(text, "kind of TCP packet", TCP_KINDS)
}

pub fn parse_range(text: &str) -> Result<Range, UnitError> {
    if text.contains(',') {
        return Err(UnitError::new(
            format!("`{text}` is one value with a comma in it"),
            format!("write a list: `[{text}]`"),
        ));
    }
    let (low, high) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
    let end = |text| integer(0..=65_535)(text).map(|value| value as u16);
    match (end(low)?, end(high)?) {
        (low, high) if low <= high => Ok(Range { low, high }),
        (low, high) => {
            Err(UnitError::new(format!("the range `{text}` runs backwards"), format!("write `{high}-{low}`")))
        }
    }
}

pub fn parse_ports(text: &str, names: &dyn SystemNames) -> Result<Range, UnitError> {
    if is_numeric(text) {
        return parse_range(text);
    }
    let port = word(text, "service", SERVICES).or_else(|error| names.service_port(text).ok_or(error))?;
    Ok(Range { low: port, high: port })
}

pub fn parse_user(text: &str, names: &dyn SystemNames) -> Result<u32, UnitError> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(integer(0..=u64::from(u32::MAX - 1))(text)? as u32);
    }
    names.user_id(text).ok_or_else(|| {
        UnitError::new(
            format!("this machine has no user `{text}`"),
            "write the numeric id if the account exists only on the gateway",
        )
    })
}

pub fn parse_dscp(text: &str) -> Result<u8, UnitError> {
    if is_numeric(text) { integer(0..=63)(text).map(|dscp| dscp as u8) } else { word(text, "DSCP name", DSCP_NAMES) }
}
