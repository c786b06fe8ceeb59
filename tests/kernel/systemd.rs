//! The units under a real systemd, which is the first process of namespaces in the lab.

mod long {
    use crate::support::*;

    const POLICY: &str = "interface: wan0
probes: [198.18.2.2]
sets: {video: {domains: [video.test]}}
uplink:
  rate: 10mbit
  adapt: {min: 1mbit, start: 5mbit}
  classes: [{name: video, match: [{dst: video}, {cgroup: system.slice/backup.service}]}, {name: rest}]
downlink: {rate: 50mbit, mirror: true}";

    const BOOT: &str = "for directory in /run /etc/qosctl /var/lib/qosctl; do mkdir -p $directory; mount -t tmpfs none $directory; done
        mount -t cgroup2 none /sys/fs/cgroup
        mount -t overlay -o lowerdir=$1/bin:/usr/bin none /usr/bin
        cp $1/policy.yaml /etc/qosctl
        exec env -i container=lab SYSTEMD_UNIT_PATH=$1/units:$2:/run/systemd/transient /lib/systemd/systemd --system --unit=qosctl.service";

    #[test]
    #[ignore]
    fn the_service_shapes_repairs_and_adapts_and_a_trial_outlives_its_own() {
        let site = Site::direct();
        let host = &site.gateway;
        host.write("policy.yaml", POLICY);
        host.write("bin/.keep", "");
        std::fs::copy(QOSCTL, host.path("bin/qosctl")).unwrap();
        for target in ["sysinit", "basic", "shutdown", "network-pre"] {
            host.write(&format!("units/{target}.target"), "[Unit]\nDefaultDependencies=no\n");
        }
        host.write("units/backup.service", "[Service]\nExecStart=/bin/sleep 600\n");
        let (directory, units) = (host.path(""), concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/systemd"));
        let mut boot = host.command("unshare");
        boot.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec", BOOT, "sh"])
            .arg(directory)
            .arg(units);
        let boot = Background::start(&mut boot);
        let inside = |line: &str| Outcome::of(boot.inside(host).args(line.split(' ')), "");
        wait_until("the service is ready", || inside("systemctl is-active qosctl").code == 0);
        let has_rate = |rate: &str| host.tc("class show dev wan0").contains(&format!("root rate {rate}"));
        assert!(has_rate("5Mbit"));

        host.sh("tc qdisc del dev wan0 root; iptables -t mangle -F; ip link del qos-wan0");
        wait_until("it is repaired", || inside("qosctl status").stdout.contains("Generation 1, no drift"));
        wait_until("probes are answered", || {
            inside("qosctl status --format prometheus")
                .stdout
                .contains("delay_seconds{interface=\"wan0\",direction=\"uplink\"}")
        });

        let bound = || host.run("iptables-save").split_once("cgroup.").map(|(_, rest)| rest[..8].to_string());
        for _ in 0..2 {
            let before = bound();
            inside("systemctl restart backup").success();
            wait_until("the rules follow the service", || bound().is_some() && bound() != before);
        }
        inside("systemctl stop backup").success();
        wait_until("the rules let go of it", || bound().is_none());
        inside("systemctl start qosctl-early").success();
        inside("test -d /sys/fs/cgroup/system.slice/backup.service").success();

        let trial = host.write("trial.yaml", "{interface: wan0, uplink: {rate: 2mbit}}");
        host.write(
            "units/login.service",
            &format!("[Service]\nType=oneshot\nExecStart=/usr/bin/qosctl apply --confirm 15s {trial}\n"),
        );
        inside("systemctl start login").success();
        inside("systemctl restart qosctl").success();
        assert!(has_rate("2Mbit"));
        wait_until("the trial is reverted", || has_rate("5Mbit"));
        inside("systemctl reload qosctl").success();
        assert_eq!(inside("systemctl show -P NRestarts qosctl").success(), "0\n");
        inside("systemctl stop qosctl").success();
        assert!(has_rate("5Mbit"));
    }
}
