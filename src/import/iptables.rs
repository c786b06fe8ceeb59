//! One rule as iptables-save prints it.

use ipnet::IpNet;

use super::cases;
use super::rule::{self, Masked, Rule, Target, Test, handle, masked, number};
use crate::policy::{Case, PROTOCOLS, Range, TcpKind, parse_network, parse_range};

/// An ACK test that comes with a length below this is after bare acknowledgements.
const LONGEST_BARE_ACK: u16 = 128;
const SYN_IS_WIDER: &str = "`tcp: syn` takes the answer to a SYN too, which `--syn` did not";
pub const ACK_IS_NEAREST: &str =
    "`tcp: ack` takes acknowledgements with no payload, where the old test went by flags and size";

pub fn parse(text: &str) -> Rule {
    let words = rule::words(text);
    let mut parser = Parser { rule: Rule::default(), module: "", ack_flag: false };
    let mut rest: &[String] = &words;
    while let [first, after @ ..] = rest {
        let negated = first == "!";
        let [option, after @ ..] = (if negated { after } else { rest }) else { break };
        if option == "-j" || option == "-g" {
            parser.rule.target = target(option == "-g", after).unwrap_or(Target::Unknown(after.join(" ")));
            break;
        }
        // Only these take free text, which may look like an option.
        let takes_text = ["--comment", "--string", "--hex-string", "-i", "-o"].contains(&option.as_str());
        let count = after.iter().take_while(|word| !word.starts_with('-') && *word != "!").count();
        let (values, after) = after.split_at(if takes_text { after.len().min(1) } else { count });
        let values: Vec<&str> = values.iter().map(String::as_str).collect();
        if parser.option(option, &values, negated).is_none() {
            let name = if option == "-m" { format!("-m {}", values.join(" ")) } else { option.clone() };
            parser.rule.tests.push((Test::Unknown(name), false));
        }
        rest = after;
    }
    parser.finish()
}

struct Parser<'a> {
    rule: Rule,
    module: &'a str,
    /// The rule wants ACK and not SYN, which only a second test narrows to bare acknowledgements.
    ack_flag: bool,
}

impl<'a> Parser<'a> {
    #[rustfmt::skip]
    const MODULES: [&'static str; 17] = [
        "tcp", "udp", "sctp", "dccp", "multiport", "mark", "connmark", "state", "conntrack", "owner", "dscp", "tos",
        "length", "connbytes", "comment", "iprange", "u32",
    ];

    /// `None` for a test that no policy has.
    fn option(&mut self, option: &str, values: &[&'a str], negated: bool) -> Option<()> {
        let any = Case::default;
        let one = |case| Test::Packet(vec![case]);
        let test = match (option, values) {
            ("-m", [module]) => {
                self.module = module;
                return Self::MODULES.contains(module).then_some(());
            }
            ("--comment", [text]) => {
                self.rule.comment = Some(text.to_string());
                return Some(());
            }
            ("--connbytes-mode", ["bytes"]) | ("--connbytes-dir", ["both"]) => return Some(()),
            ("--connbytes-dir", _) => {
                self.rule.inexact = Some("`conn_bytes` counts both directions, where the old rule counted one");
                return Some(());
            }
            ("-s" | "-d", [network]) => one(cases::of_address(parse_network(network).ok()?, option == "-s")),
            ("--src-range" | "--dst-range", [range]) => {
                Test::Packet(prefixes(range)?.map(|part| cases::of_address(part, option == "--src-range")).collect())
            }
            ("-i", [name]) => Test::In(name.to_string()),
            ("-o", [name]) => Test::Out(name.to_string()),
            ("-p", [name]) => {
                let known = PROTOCOLS.iter().find(|(known, _)| known == name).map(|(_, number)| *number);
                one(Case { proto: Some(known.or(number(name))?), ..any() })
            }
            ("--sport" | "--sports" | "--dport" | "--dports" | "--ports", [list]) => {
                return self.ports(option, list, negated);
            }
            ("--tcp-flags", [tested, set]) if !negated => return self.flags(tested, set),
            ("--u32", [program]) if negated && self.ack_flag && program.contains(">>0x1a&0x3c@") => {
                // qosctl's own spelling of `tcp: ack`, in which a length comes first.
                self.rule.tests.pop();
                self.ack_flag = false;
                self.rule.tests.push((one(Case { tcp: Some(TcpKind::Ack), ..any() }), false));
                return Some(());
            }
            ("--mark", [mark]) if self.module == "mark" => Test::Mark(masked(mark)?),
            ("--mark", [mark]) => Test::ConnectionMark(masked(mark)?),
            ("--state" | "--ctstate", [states]) => {
                let has = |name| states.split(',').any(|state| state == name);
                states.split(',').all(|state| !state.ends_with("NAT")).then_some(())?;
                Test::State { first: has("NEW"), later: has("ESTABLISHED") }
            }
            ("--uid-owner", [uid]) => one(Case { user: Some(number(uid)?), ..any() }),
            ("--dscp", [dscp]) => one(Case { dscp: Some(number(dscp)?), ..any() }),
            ("--tos", [tos]) => Test::Packet(of_tos(masked(tos)?, &mut self.rule.inexact)?),
            ("--length", [range]) => one(Case { length: Some(parse_range(range).ok()?), ..any() }),
            ("--connbytes", [range]) => {
                let (least, most) = range.split_once(':').unwrap_or((range, ""));
                let from = |bytes: u64| one(Case { conn_bytes: Some(bytes).filter(|bytes| *bytes > 0), ..any() });
                if let Some(above) = number::<u64>(most).and_then(|most| most.checked_add(1)) {
                    (!negated).then(|| self.rule.tests.push((from(above), true)))?;
                }
                from(number(least)?)
            }
            _ => return None,
        };
        self.rule.tests.push((test, negated));
        Some(())
    }

    fn ports(&mut self, option: &str, list: &str, negated: bool) -> Option<()> {
        let mut ports = list.split(',').map(|range| parse_range(range).ok()).collect::<Option<Vec<Range>>>()?;
        ports = cases::port_set(ports);
        // The other ports are a list too, which keeps the negation out of the order of classes.
        let is_turned = negated && option != "--ports" && !ports.is_empty();
        if is_turned {
            ports = cases::gaps(&ports);
        }
        let source = (!option.starts_with("--d")).then(|| Case { sport: ports.clone(), ..Case::default() });
        let destination = (!option.starts_with("--s")).then(|| Case { dport: ports, ..Case::default() });
        self.rule.tests.push((Test::Packet(source.into_iter().chain(destination).collect()), negated && !is_turned));
        Some(())
    }

    fn flags(&mut self, tested: &str, set: &str) -> Option<()> {
        match set {
            "SYN" => {
                self.rule.inexact = tested.contains("ACK").then_some(SYN_IS_WIDER).or(self.rule.inexact);
                self.rule.tests.push((Test::Packet(vec![Case { tcp: Some(TcpKind::Syn), ..Case::default() }]), false));
            }
            "ACK" => self.ack_flag = true,
            _ => return None,
        }
        Some(())
    }

    fn finish(mut self) -> Rule {
        let is_short = |case: &Case| case.length.is_some_and(|length| length.high <= LONGEST_BARE_ACK);
        let limits_size = |(test, negated): &(Test, bool)| {
            !negated && matches!(test, Test::Packet(cases) if cases.iter().all(is_short))
        };
        if self.ack_flag && self.rule.tests.iter().any(limits_size) {
            self.rule.inexact = Some(ACK_IS_NEAREST);
            self.rule.tests.push((Test::Packet(vec![Case { tcp: Some(TcpKind::Ack), ..Case::default() }]), false));
        } else if self.ack_flag {
            self.rule.tests.push((Test::Unknown("--tcp-flags".into()), false));
        }
        self.rule
    }
}

fn prefixes(range: &str) -> Option<impl Iterator<Item = IpNet>> {
    let (first, last) = range.split_once('-')?;
    Some(match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) => ipnet::IpSubnets::from(ipnet::Ipv4Subnets::new(first, last, 0)),
        _ => ipnet::Ipv6Subnets::new(first.parse().ok()?, last.parse().ok()?, 0).into(),
    })
}

/// Each DSCP that a test of the whole TOS byte lets through; `None` if it asks for an ECN bit.
pub fn of_tos(tos: Masked, inexact: &mut Option<&'static str>) -> Option<Vec<Case>> {
    const ECN: u32 = 3;
    if tos.mask & ECN != 0 {
        *inexact = Some("`dscp` takes packets whatever their ECN bits, where the old TOS test did not");
    }
    let passing = (0..64u8).filter(|dscp| (u32::from(*dscp) << 2 ^ tos.value) & tos.mask & 0xff == 0);
    let cases = passing.map(|dscp| Case { dscp: Some(dscp).filter(|_| tos.mask & 0xfc != 0), ..Case::default() });
    let mut cases: Vec<Case> = cases.collect();
    cases.dedup();
    (!cases.is_empty()).then_some(cases)
}

fn target(is_goto: bool, words: &[String]) -> Option<Target> {
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    Some(match words[..] {
        [chain] if is_goto => Target::Goto(chain.into()),
        ["MARK", "--set-xmark", mark] => Target::Mark(masked(mark)?),
        ["CONNMARK", "--set-xmark", mark] => Target::ConnectionMark(masked(mark)?),
        ["CONNMARK", "--save-mark", "--nfmask", from, "--ctmask", to] => {
            Target::Save { from: number(from)?, to: number(to)? }
        }
        ["CONNMARK", "--restore-mark", "--nfmask", to, "--ctmask", from] => {
            Target::Restore { from: number(from)?, to: number(to)? }
        }
        ["CLASSIFY", "--set-class", class] => Target::Classify(handle(class)?),
        ["SET", "--map-set", set, side, ..] => Target::LookUp { set: set.into(), is_source: side == "src" },
        ["RETURN"] => Target::Return,
        ["ACCEPT"] => Target::Accept,
        ["MARK" | "CONNMARK" | "HMARK" | "IPMARK" | "IMQ" | "DSCP" | "TOS", ..] => return None,
        [name, ..] => Target::Jump(name.into()),
        [] => Target::None,
    })
}
