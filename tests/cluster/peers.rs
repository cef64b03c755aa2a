//! The hold on peers, turned on by one annotation of the namespace, beside twins in another namespace.

use std::thread;

use serde_json::{Value, json};

use crate::{
    database::Database,
    manifest::{deployment, get, pod, shell, web_replicas, with, with_data},
    namespace::{Namespace, Pod},
    release::{Release, admitted},
    support::{assert_has, fleet::column, sleep_ms},
};

/// The replicas of one workload, and their twins.
struct Sides<'a> {
    namespace: &'a Namespace,
    native: Vec<Pod<'a>>,
    ours: Vec<Pod<'a>>,
}

fn restarts(pods: &[Pod]) -> Vec<u64> {
    pods.iter().map(Pod::restarts).collect()
}

/// Which of them have been restarted since.
fn restarted(pods: &[Pod], before: &[u64]) -> Vec<usize> {
    let counts = restarts(pods).into_iter().zip(before).enumerate();
    counts.filter(|(_, (now, before))| now > *before).map(|(index, _)| index).collect()
}

impl Sides<'_> {
    fn are_ready(&self) {
        for pod in self.native.iter().chain(&self.ours) {
            self.namespace.until("all are ready", || pod.app()["ready"] == true);
        }
    }

    /// Only the canary is restarted, and every twin, whatever happens `meanwhile`.
    fn ride_out(
        &self,
        database: &Database,
        begin_outage: impl Fn(&Database),
        meanwhile: impl Fn(),
    ) {
        let (native, ours) = (restarts(&self.native), restarts(&self.ours));
        begin_outage(database);
        self.namespace.until("every twin and the canary are restarted", || {
            restarted(&self.native, &native).len() == 4 && !restarted(&self.ours, &ours).is_empty()
        });
        let canary = restarted(&self.ours, &ours)[0];
        let reason = format!(
            "4 of 4 replicas are failing, and the canary {} was restarted",
            self.ours[canary].name
        );
        let status = || self.namespace.readylatch("status deploy/web").out;
        self.namespace.until("three are held", || status().matches(&reason).count() == 3);
        let table = self.namespace.readylatch("status deploy/web --as viewer").ok();
        println!("{table}");
        assert_eq!(column(&table, "HOLD").iter().filter(|it| **it == "peers_failing").count(), 3);
        assert_has(&table, "4 of 4 replicas are failing");
        assert!(table.lines().all(|row| row.matches("answered 500").count() <= 1));
        let events =
            || self.namespace.kubectl("get events --field-selector involvedObject.name=web");
        self.namespace.until("an event tells of the hold", || events().contains("LivenessHeld"));
        meanwhile();
        self.namespace.until("three are still held", || status().matches(&reason).count() == 3);
        database.come_back();
        self.are_ready();
        assert_eq!(restarted(&self.ours, &ours), [canary]);
        self.namespace
            .until("an event tells of its end", || events().contains("LivenessHoldEnded"));
    }

    /// These replicas hang, and each is restarted once.
    fn hang(&self, replicas: &[usize]) {
        let sides = [&self.native, &self.ours].map(|pods| (pods, restarts(pods)));
        thread::scope(|scope| {
            for pod in replicas.iter().flat_map(|index| [&self.native[*index], &self.ours[*index]])
            {
                scope.spawn(|| pod.shell("pkill -STOP -x 'test-app|httpd'"));
            }
        });
        for (pods, before) in sides {
            self.namespace.until("they are restarted", || restarted(pods, &before) == replicas);
        }
        self.are_ready();
    }

    fn holds_in_the_log(&self) -> usize {
        self.ours.iter().map(|pod| pod.log().matches("was held as peers_failing").count()).sum()
    }
}

/// Each of the three is Ready only while two of those in /data/members are alive.
fn quorum() -> Value {
    let script = "mkdir -p /tmp/cgi-bin && cd /tmp && touch live && cat >cgi-bin/ready <<'END'\n#!/bin/sh\n\
        up=$(for ip in `cat /data/members`; do timeout 2 wget -qO- $ip:8080/live && echo up & done | wc -l)\n\
        [ ! -e /data/members ] || [ $up -ge 2 ] || echo HTTP/1.0 503 Alone\n\
        printf '\\r\\n'\nEND\nchmod +x cgi-bin/ready && exec httpd -f -p 8080";
    let fields = json!({"command": shell(script), "readinessProbe": get("/cgi-bin/ready")});
    let mut members = deployment(with_data(with(pod("quorum", 0), fields)));
    members["spec"]["replicas"] = 3.into();
    members
}

#[test]
#[ignore = "needs the throwaway node"]
fn one_restart_is_tried_first_and_the_others_follow_only_if_it_helps() {
    let release = Release::prepare("helm");
    let (native, shop) = (&release.own.another(), &release.shop);
    shop.kubectl(&format!("annotate namespace {} readylatch/hold-when=peers", shop.name));
    release.install("");
    shop.add_viewer();
    let database = Database::start(native);
    let address = release.own.get("service/readylatch-controller")["spec"]["clusterIP"].take();
    let argument = format!(r#""--controller",{address}"#);
    release.injects();
    assert_has(&admitted(shop, &pod("a", 0)).to_string(), &argument);
    let mut hangs = deployment(pod("hangs", 0));
    hangs["spec"]["replicas"] = 4.into();
    for side in [native, shop] {
        side.apply(&hangs);
        side.apply(quorum());
        side.apply(web_replicas("web", 4, &database.address));
    }
    let [web, hangs, quorum] = ["web", "hangs", "quorum"].map(|name| Sides {
        namespace: shop,
        native: native.replicas(name),
        ours: shop.replicas(name),
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            hangs.hang(&[0]);
            assert_eq!(hangs.holds_in_the_log(), 0);
            hangs.hang(&[0, 1, 2, 3]);
            assert_eq!(hangs.holds_in_the_log(), 3);
        });
        scope.spawn(|| {
            for members in [&quorum.native, &quorum.ours] {
                let ips =
                    Vec::from_iter(members.iter().map(|it| it.object()["status"]["podIP"].take()));
                let ips = Vec::from_iter(ips.iter().filter_map(Value::as_str)).join(" ");
                members.iter().for_each(|it| drop(it.shell(&format!("echo {ips} >/data/members"))));
            }
            quorum.hang(&[0, 1, 2]);
            assert_eq!(quorum.holds_in_the_log(), 2);
            assert!(quorum.ours.iter().any(|it| it.log().contains("was cured by its restart")));
        });
        web.ride_out(&database, |it| it.go_down(), || {});
        // After 16 s of silence the controller begins anew, with another canary.
        sleep_ms(25_000);
    });
    let scale_controller = |replicas: u32| {
        release
            .own
            .kubectl(&format!("scale deployment/readylatch-controller --replicas {replicas}"))
    };
    let lose_the_controller = || {
        release.restart_controller();
        sleep_ms(10_000);
        scale_controller(0);
        sleep_ms(30_000);
        scale_controller(1);
    };
    web.ride_out(&database, |it| it.run_out_of_connections(), lose_the_controller);
    shop.until("history shows what was spared", || {
        let history: Value = serde_json::from_str(&shop.readylatch("history --json").ok()).unwrap();
        history["spared"][0]["workload"] == "deployment/web"
    });
    println!("{}", shop.readylatch("history").ok());

    scale_controller(0);
    release
        .own
        .kubectl("wait --for delete pod -l app.kubernetes.io/component=controller --timeout 240s");
    hangs.hang(&[1, 2, 3]);
    assert_eq!(hangs.holds_in_the_log(), 3);
    assert_has(&shop.readylatch("status deploy/hangs").ok(), "can't be reached");
}
