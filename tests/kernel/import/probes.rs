//! Sends the same packets through an old set-up and through its import, with `tc` as the judge.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use crate::support::*;

pub enum Probe {
    Forwarded(Packet),
    /// Sent by the gateway itself.
    Local(Packet),
    /// Data from the LAN in an open connection to this port.
    Stream(Family, u16),
    /// A download: the answer from this UDP port.
    Answer(Family, u16),
}

pub fn udp(family: Family, port: u16) -> Packet {
    Packet::udp((family.lan(), 40_000), (family.unanswering(), port)).payload(100)
}

pub fn tcp(family: Family, port: u16, flags: u8) -> Packet {
    Packet::tcp((family.lan(), 40_000), (family.unanswering(), port), flags)
}

pub fn quiet_site() -> Site {
    let site = Site::direct();
    site.silence_neighbours();
    site
}

/// A meter that names each class by its rate, its ceiling and its prio.
fn meter(gateway: &Namespace, device: &str) -> (ClassMeter, BTreeMap<String, String>) {
    let describe = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let after = |key| words.iter().position(|word| *word == key).map(|at| words[at + 1]);
        let text = match words[..] {
            // With no parent to borrow from, a class's ceiling is its rate.
            ["class", "htb", _, place, ..] => {
                let ceil = after(if place == "root" { "rate" } else { "ceil" })?;
                format!("{}-{ceil} prio {}", after("rate")?, after("prio")?)
            }
            ["class", "hfsc", ..] => after("m2")?.to_string(),
            _ => return None,
        };
        Some((words[2].to_string(), text))
    };
    let names = gateway.run(&format!("tc class show dev {device}")).lines().filter_map(describe).collect();
    (ClassMeter::new(gateway, device, []), names)
}

/// `ifb` is where downloads are shaped, if any probe is one.
fn classes(site: &Site, probes: &[Probe], ifb: &str) -> Vec<String> {
    let (lan, gateway) = (RawSender::new(&site.lan), RawSender::new(&site.gateway));
    let mut meters = BTreeMap::new();
    let mut class_of = |device: &str, activity: &mut dyn FnMut()| {
        let (meter, names) = meters.entry(device.to_string()).or_insert_with(|| meter(&site.gateway, device));
        let id = meter.class_of(activity);
        names.get(&id).unwrap_or_else(|| panic!("{id}")).clone()
    };
    let class = |probe: &Probe| match *probe {
        Probe::Forwarded(ref packet) => class_of("wan0", &mut || lan.send(packet)),
        Probe::Local(ref packet) => class_of("wan0", &mut || gateway.send(packet)),
        Probe::Stream(family, port) => {
            let listener = site.far.enter(|| TcpListener::bind((family.far(), port))).unwrap();
            let mut stream = site.lan.enter(|| TcpStream::connect((family.far(), port))).unwrap();
            let accepted = listener.accept().unwrap();
            let class = class_of("wan0", &mut || stream.write_all(&[0; 300]).unwrap());
            drop((accepted, stream));
            sleep(0.1);
            class
        }
        Probe::Answer(family, port) => {
            let (client, server) = (site.lan.udp_socket((family.lan(), 0)), site.far.udp_socket((family.far(), port)));
            server.set_read_timeout(Some(seconds(2.0))).unwrap();
            client.send_to(b"?", (family.far(), port)).unwrap();
            let (_, outside) = server.recv_from(&mut [0]).unwrap();
            class_of(ifb, &mut || drop(server.send_to(b"!", outside)))
        }
    };
    probes.iter().map(class).collect()
}

pub struct Migration {
    pub policy: String,
    pub warnings: String,
    /// Of each probe, before and after alike.
    pub classes: Vec<String>,
}

/// Imports what is there, retires it, applies the import, and requires each probe to fare the same.
#[track_caller]
pub fn migrate(site: &Site, probes: &[Probe], old_ifb: &str) -> Migration {
    let before = classes(site, probes, old_ifb);
    let imported = site.gateway.qosctl("import wan0").expect_code(0);
    site.gateway.sh("iptables -t mangle -F; ip6tables -t mangle -F; iptables -t raw -F; iptables -F
        nft delete table inet own || true; tc qdisc del dev wan0 ingress || true");
    let applied = site.gateway.qosctl_with("apply --force", &imported.stdout);
    assert_eq!(applied.code, 0, "{}{}", imported.stdout, applied.stderr);
    assert_eq!(before, classes(site, probes, "qos-wan0"), "{}", imported.stdout);
    if lab_setting("SHOW", 0) == 1 {
        println!("{}{before:?}", imported.stdout);
    }
    Migration { policy: imported.stdout, warnings: imported.stderr, classes: before }
}

impl Migration {
    /// So that agreement is not just everything landing in the default.
    #[track_caller]
    pub fn assert_reached(&self, count: usize) {
        let distinct: std::collections::BTreeSet<&String> = self.classes.iter().collect();
        assert_eq!(distinct.len(), count, "{:?}", self.classes);
        println!("  {} packets agree, in {count} classes", self.classes.len());
    }

    #[track_caller]
    pub fn assert_noted(&self, text: &str) {
        let comments: Vec<&str> =
            self.policy.lines().filter_map(|line| line.trim().strip_prefix('#')).map(str::trim).collect();
        assert!(self.warnings.contains(text) && comments.join(" ").contains(text), "no `{text}` in {}", self.policy);
    }
}
