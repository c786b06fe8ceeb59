use super::*;
use std::fs;
use std::process::Command;

/// Makes one of the lab's emulated cards `wan0`, and has it send a packet, which goes nowhere.
fn with_card(module: &str) -> Namespace {
    let host = Namespace::new("host");
    Outcome::of(Command::new("modprobe").arg(module), "").success();
    let has_driver = |name: &String| {
        fs::read_link(format!("/sys/class/net/{name}/device/driver")).is_ok_and(|driver| driver.ends_with(module))
    };
    let names = fs::read_dir("/sys/class/net").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let card = names.into_iter().find(has_driver).expect("a card from lab/vm");
    Outcome::of(Command::new("ip").args(["link", "set", &card, "netns", host.name(), "name", "wan0"]), "").success();
    host.ip("addr add 198.18.0.2/24 dev wan0\nlink set wan0 up");
    // Time for the carrier to appear.
    sleep(5.0);
    host.udp_socket((Family::V4.wan(), 0)).send_to(b"?", (Family::V4.next_hop(), 9)).unwrap();
    sleep(0.1);
    host
}

fn at(rate: &str) -> String {
    format!("interface: wan0\nuplink: {{rate: {rate}, qdisc: pfifo}}\n")
}

#[test]
#[ignore]
fn a_driver_without_bql_matters_once_the_link_is_the_bottleneck() {
    // It has none before Linux 6.11.
    let host = with_card("virtio_net");
    host.run("ethtool -s wan0 speed 100 duplex full");
    assert_says(&doctor_for(&host, &at("98mbit")).finds(&["no-bql"]), "256 packets");
    doctor_for(&host, &at("80mbit")).is_healthy();
}

#[test]
#[ignore]
fn a_long_driver_queue_goes_with_a_bql_limit() {
    let host = with_card("e1000");
    host.sh("echo 5000000 >/sys/class/net/wan0/queues/tx-0/byte_queue_limits/limit_min");
    assert_says(&doctor_for(&host, &at("950mbit")).finds(&["long-queue"]), "bql_limit: 250000");
    host.apply(&(at("950mbit") + "device: {bql_limit: 250000}"));
    doctor(&host).is_healthy();
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn a_rate_above_the_links_speed() {
        let host = Namespace::new("host");
        host.ip("tuntap add wan0 mode tap");
        host.run("ethtool -s wan0 speed 100 duplex full");
        assert_says(&doctor_for(&host, &at("200mbit")).finds(&["link-speed"]), "rate: 95mbit");
        doctor_for(&host, &at("95mbit")).finds(&[]);
    }

    #[test]
    #[ignore]
    fn offloads_matter_only_on_a_slow_link() {
        let host = Namespace::with_wan();
        host.run("ethtool -K wan0 tso on gso on gro on");
        doctor_for(&host, &at("100mbit")).is_healthy();
        let remedy = "device: {tso: off, gso: off, gro: off}";
        assert_says(&doctor_for(&host, &at("2mbit")).finds(&["offloads"]), remedy);
        doctor_for(&host, &(at("2mbit") + remedy)).is_healthy();
        doctor_for(&host, "interface: wan0\nuplink: {rate: 2mbit, scheduler: tbf, qdisc: pfifo}").is_healthy();

        host.apply(&(at("2mbit") + remedy));
        host.sysctl("net/ipv4/ip_forward", "1");
        host.run("ethtool -K peer0 gro on");
        assert_says(&doctor(&host).finds(&["offloads"]), "ethtool -K peer0 gro off");
        host.run("ethtool -K peer0 gro off");
        doctor(&host).is_healthy();
    }

    #[test]
    #[ignore]
    fn txqueuelen_matters_only_to_pfifo_fast() {
        let host = Namespace::with_wan();
        host.ip("link set wan0 txqueuelen 10000");
        doctor_for(&host, &at("100mbit")).is_healthy();
        let policy = at("100mbit").replace("pfifo", "pfifo_fast");
        assert_says(&doctor_for(&host, &policy).finds(&["long-queue"]), "txqueuelen: 412");
        doctor_for(&host, &(policy + "device: {txqueuelen: 412}")).is_healthy();
    }
}
