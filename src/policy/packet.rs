//! One packet, as `explain` and `expect` describe it.

use std::net::IpAddr;

use super::match_values::{self, Proto};
use super::reader::{integer, size, word};
use super::vocabulary::{DSCP_NAMES, PROTOCOLS, PROTOCOLS_WITH_PORTS};
use super::{Family, SystemNames, TCP, TcpKind, check_interface_name};
use crate::diagnostic::suggest;
use crate::model::Direction;
use crate::units::{self, UnitError};

/// A field is `None` where its key was not given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet {
    pub family: Option<Family>,
    pub proto: Option<Proto>,
    pub src: Option<IpAddr>,
    pub dst: Option<IpAddr>,
    pub sport: Option<u16>,
    pub dport: Option<u16>,
    pub from: Option<String>,
    /// The interface that a download leaves by, which a mirrored `from` tests.
    pub to: Option<String>,
    pub user: Option<u32>,
    pub dscp: Option<u8>,
    pub length: Option<u16>,
    /// The inner `None` is any other TCP packet, written `data`.
    pub tcp: Option<Option<TcpKind>>,
    pub conn_bytes: Option<u64>,
    /// As the user's own firewall set it.
    pub mark: Option<u32>,
}

const TCP_KINDS: &[(&str, Option<TcpKind>)] =
    &[("syn", Some(TcpKind::Syn)), ("ack", Some(TcpKind::Ack)), ("data", None)];

impl Packet {
    pub const KEYS: [&str; 14] = [
        "family",
        "proto",
        "src",
        "dst",
        "sport",
        "dport",
        "from",
        "to",
        "user",
        "dscp",
        "length",
        "tcp",
        "conn_bytes",
        "mark",
    ];

    pub fn set(&mut self, key: &str, text: &str, names: &dyn SystemNames) -> Result<(), UnitError> {
        match key {
            "family" => self.family = Some(match_values::parse_family(text)?),
            "proto" => self.proto = Some(match_values::parse_proto(text)?),
            "src" => self.src = Some(parse_address(text)?),
            "dst" => self.dst = Some(parse_address(text)?),
            "sport" => self.sport = Some(parse_port(text, names)?),
            "dport" => self.dport = Some(parse_port(text, names)?),
            "from" => self.from = Some(check_interface_name(text)?),
            "to" => self.to = Some(check_interface_name(text)?),
            "user" => self.user = Some(match_values::parse_user(text, names)?),
            "dscp" => self.dscp = Some(match_values::parse_dscp(text)?),
            "length" => self.length = Some(size(20..=65_535)(text)? as u16),
            "tcp" => self.tcp = Some(word(text, "kind of TCP packet", TCP_KINDS)?),
            "conn_bytes" => self.conn_bytes = Some(units::parse_size(text)?),
            "mark" => self.mark = Some(integer(0..=u32::MAX.into())(text)? as u32),
            _ => return Err(Self::unknown_key(key)),
        }
        Ok(())
    }

    pub fn unknown_key(key: &str) -> UnitError {
        let fix = match key {
            "host" => "say which end: `src` or `dst`".into(),
            "port" => "say which end: `sport` or `dport`".into(),
            _ => suggest(key, Self::KEYS),
        };
        UnitError::new(format!("a packet has no key `{}`", key.escape_debug()), fix)
    }

    /// Each key that was given, with its value as `set` reads it.
    pub fn given(&self) -> Vec<(&'static str, String)> {
        let kind = |kind| TCP_KINDS.iter().find(|(_, known)| *known == kind).map(|(name, _)| name.to_string());
        let values = [
            self.family.map(|family| family.name().into()),
            self.proto.map(match_values::show_proto),
            self.src.map(|address| address.to_string()),
            self.dst.map(|address| address.to_string()),
            self.sport.map(|port| port.to_string()),
            self.dport.map(|port| port.to_string()),
            self.from.clone(),
            self.to.clone(),
            self.user.map(|user| user.to_string()),
            self.dscp.map(|dscp| match_values::name_of(dscp, DSCP_NAMES)),
            self.length.map(|length| length.to_string()),
            self.tcp.and_then(kind),
            self.conn_bytes.map(units::size_literal),
            self.mark.map(|mark| format!("{mark:#x}")),
        ];
        Self::KEYS.into_iter().zip(values).filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// The family that each of the keys tells, of those that tell one.
    pub fn families(&self) -> impl Iterator<Item = Family> {
        let of_addresses = [self.src, self.dst].into_iter().flatten().map(|address| Family::of(address.into()));
        self.family.into_iter().chain(of_addresses)
    }

    /// Refuses a description that no packet in `direction` fits.
    pub fn check(&self, direction: Direction) -> Result<(), UnitError> {
        if self.families().min() != self.families().max() {
            return Err(UnitError::new("the packet is both IPv4 and IPv6", "keep to one family"));
        }
        let is_among = |allowed: &[u8]| {
            self.proto.is_none_or(|proto| matches!(proto, Proto::Number(number) if allowed.contains(&number)))
        };
        if self.sport.or(self.dport).is_some() && !is_among(&PROTOCOLS_WITH_PORTS) {
            let with_ports = PROTOCOLS_WITH_PORTS.map(|number| match_values::name_of(number, PROTOCOLS)).join(", ");
            return Err(UnitError::new("this protocol has no ports", format!("remove them, or use {with_ports}")));
        }
        if self.tcp.is_some() && !is_among(&[TCP]) {
            return Err(UnitError::new("`tcp` describes a packet of another protocol", "remove `tcp` or `proto`"));
        }
        match direction {
            Direction::Uplink if self.to.is_some() => {
                Err(UnitError::new("an upload leaves by the policy's interface", "remove `to`"))
            }
            Direction::Downlink if self.from.is_some() || self.user.is_some() => Err(UnitError::new(
                "a download comes in by the policy's interface, so it has no `from` and no `user`",
                "remove the key; `to` names the interface that it leaves by",
            )),
            _ if self.from.is_some() && self.user.is_some() => Err(UnitError::new(
                "a packet that came in by an interface has no local owner",
                "remove `from` or `user`",
            )),
            _ => Ok(()),
        }
    }
}

/// As arguments for `explain`.
impl std::fmt::Display for Packet {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words: Vec<String> = self.given().iter().map(|(key, value)| format!("{key}={value}")).collect();
        out.write_str(&words.join(" "))
    }
}

fn parse_address(text: &str) -> Result<IpAddr, UnitError> {
    text.trim().parse().map_err(|_| {
        UnitError::new(
            format!("`{text}` is not one address"),
            "write it like `10.0.0.3` or `fd00::3`; names are not looked up",
        )
    })
}

fn parse_port(text: &str, names: &dyn SystemNames) -> Result<u16, UnitError> {
    match match_values::parse_ports(text, names)? {
        range if range.low == range.high => Ok(range.low),
        range => Err(UnitError::new("a packet has one port at each end", format!("write `{}`", range.low))),
    }
}
