//! Each policy of docs/recipes.md, as written, on real packets.

use crate::office::{look_up_video, office, resolvers};
use crate::support::*;

const PAGE: &str = include_str!("../../docs/recipes.md");

fn recipe(title: &str) -> &'static str {
    let section = PAGE.split_once(&format!("## {title}\n")).unwrap().1;
    section.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0
}

/// As tc has it.
fn limits(host: &Namespace, direction: &str, name: &str) -> String {
    let class = &host.classes(direction)[name];
    host.run(&format!("tc class show dev {} classid {}", class.device, class.classid))
}

#[test]
#[ignore]
fn each_does_what_its_title_says() {
    let (site, [guest, _child]) = office();
    let (host, far, address) = (&site.gateway, Family::V4.far(), |text: &str| text.parse().unwrap());
    let (desk, nas) = ((&site.lan, Family::V4.lan()), (&site.lan, Family::V4.guest()));
    assert_eq!(PAGE.matches("```yaml").count(), 5);
    for (title, from, to, class, direction, limit) in [
        ("Cap guests", (&guest, address("10.0.1.2")), (far, 443), "guests", "downlink", "ceil 30Mbit"),
        ("Put calls first", desk, (far, 3478), "calls", "uplink", "prio 0 rate 3Mbit ceil 6Mbit"),
        ("Limit a service", nas, (far, 873), "backup", "uplink", "ceil 10Mbit"),
        ("Slow a streaming site", desk, (address("198.18.2.7"), 443), "video", "downlink", "ceil 5Mbit"),
    ] {
        host.qosctl_with("check --strict", recipe(title)).success();
        host.apply(recipe(title));
        if class == "video" {
            let _resolvers = resolvers(&site, &host.qosctl_with("compile --format dnsmasq", recipe(title)).success());
            look_up_video(&site);
        }
        let mut meters = BothWays::of(host);
        let [chosen, other] = [(from, to), (desk, (far, 80))].map(|(from, to)| Conversation::new(&site, from, to));
        assert_eq!([chosen, other].map(|talk| meters.classes_of(|| talk.exchange())), [[class; 2], ["other"; 2]]);
        assert!(limits(host, direction, class).contains(limit), "{title}: {}", limits(host, direction, class));
    }

    host.apply(recipe("A night-time rate"));
    let commands = Vec::from_iter(PAGE.lines().filter_map(|line| Some(line.split_once("* root qosctl ")?.1)));
    assert_eq!(commands.len(), 2);
    for (command, limit) in commands.into_iter().zip(["ceil 19Mbit", "ceil 2Mbit"]) {
        host.qosctl(command).success();
        assert!(limits(host, "uplink", "backup").contains(limit));
    }
}
