//! Classes under cake, against tc's own counts of each tin.

use crate::support::*;

const TINS: [&str; 4] = ["bulk", "besteffort", "video", "voice"];

fn policy(head: &str, downlink: &str) -> String {
    format!(
        "interface: wan0
{head}
uplink:
  rate: 10mbit
  scheduler: cake
  classes:
    - {{name: calls, tin: voice, match: [{{port: 5060}}]}}
    - {{name: backup, tin: bulk, match: [{{host: [10.0.0.3, 'fd00:a::3']}}]}}
    - {{name: marked, tin: video, match: [{{dscp: cs1}}]}}
    - {{name: names, tin: voice, match: [{{port: 53}}]}}
    - {{name: rest}}
downlink: {downlink}"
    )
}

/// The tin that takes a packet in each direction.
fn tins_of(host: &Namespace, activity: impl FnOnce()) -> Vec<Vec<&'static str>> {
    let counts = || -> Vec<Vec<u64>> {
        let qdiscs: Vec<serde_json::Value> = serde_json::from_str(&host.run("tc -s -j qdisc show")).unwrap();
        let tins = qdiscs.iter().filter_map(|qdisc| qdisc["tins"].as_array());
        tins.map(|tins| tins.iter().map(|tin| tin["sent_packets"].as_u64().unwrap()).collect()).collect()
    };
    let before = counts();
    activity();
    let grown =
        |(old, new): (&Vec<u64>, Vec<u64>)| (0..4).filter(|tin| new[*tin] > old[*tin]).map(|tin| TINS[tin]).collect();
    before.iter().zip(counts()).map(grown).collect()
}

#[test]
#[ignore]
fn a_class_picks_its_tin_both_ways_whatever_the_dscp_says() {
    for firewall in FIREWALLS {
        let site = Site::direct();
        site.silence_neighbours();
        let (host, policy) = (&site.gateway, policy(&format!("firewall: {firewall}"), "{rate: 50mbit, mirror: true}"));
        host.apply(&policy);
        host.run("iptables -A FORWARD -m mark ! --mark 0 -j DROP");
        for family in FAMILIES {
            for (from, port, dscp, tin) in [
                (family.lan(), 5060, 8, "voice"),
                (family.guest(), 80, 46, "bulk"),
                (family.lan(), 80, 8, "video"),
                (family.lan(), 53, 0, "voice"),
                (family.lan(), 80, 46, "besteffort"),
            ] {
                let talk = Conversation::new(&site, (&site.lan, from), (family.far(), port)).with_tos(dscp << 2);
                assert_eq!(tins_of(host, || talk.exchange()), [[tin]; 2], "{firewall}: {from} to port {port}");
            }
        }
        let status = host.qosctl("status --format json").json();
        let row = |name: &str| status["classes"].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap();
        assert_eq!((&row("calls")["tin"], &row("calls")["packets"]), (&"voice".into(), &4.into()));
        assert!(host.qosctl("status --no-drift").success().contains("calls (voice)"));
        assert_eq!(status["drift"][0]["drifted"], false);
        host.qosctl_with("diff", &host.qosctl("import wan0").success()).expect_code(0);

        let edit = host.qosctl_with("apply", &policy.replace("tin: bulk", "tin: video")).success();
        assert!(edit.contains("bulk") && edit.contains("video"), "{edit}");
        host.qosctl("set wan0 rate=5mbit").success();
        host.apply("{interface: wan0, uplink: {rate: 10mbit, scheduler: cake}}");
        assert_eq!(host.run("tc filter show dev wan0"), "");
    }
}

#[test]
#[ignore]
fn frames_alone_pick_a_downloads_tin_and_leave_no_mark() {
    let site = Site::direct();
    site.silence_neighbours();
    let classes = "[{name: calls, tin: voice, match: [{sport: 5060}]}, {name: rest, tin: bulk}]";
    site.gateway.apply(&policy("conntrack: false", &format!("{{rate: 50mbit, scheduler: cake, classes: {classes}}}")));
    site.gateway.run("iptables -A FORWARD -m mark ! --mark 0 -j DROP");
    for (port, tins) in [(5060, [["voice"]; 2]), (80, [["besteffort"], ["bulk"]])] {
        let talk = Conversation::new(&site, (&site.lan, Family::V4.lan()), (Family::V4.far(), port));
        assert_eq!(tins_of(&site.gateway, || talk.exchange()), tins);
    }
}
