//! Two hosts that are network namespaces, joined by a link: with no adapter, or with the stand-in's.
//!
//! This host is 10.77.0.1 on `link0`. `far COMMAND` runs a command on the other, 10.77.0.2, and so
//! does the remote shell `$RSH`. `link N` adds `linkN`, which is 10.77.N.0/24.

use fabtests_integration::stand_in::{Cluster, Profile};
use fabtests_integration::{Job, installed};

use crate::HIDE_ADAPTERS;
use crate::cli_support::as_a_user_of;

const PRELUDE: &str = r#"
exec 3< <(exec unshare --net --ipc --uts sh -c 'hostname far; echo; exec sleep 1000 2>&-')
export FAR=$! RSH=$TMPDIR/rsh
read -ru 3
far() { nsenter --target "$FAR" --net --ipc --uts "$@"; }
install /dev/stdin "$RSH" <<'END'
#!/bin/bash
while [[ $1 == -* ]]; do shift; done
exec nsenter --target "$FAR" --net --ipc --uts $ON_FAR bash -c "${*:2}"
END
link() {
    ip link add "link$1" type veth peer "link$1" netns "$FAR"
    ip address add "10.77.$1.1/24" dev "link$1"
    far ip address add "10.77.$1.2/24" dev "link$1"
    ip link set "link$1" up
    far ip link set "link$1" up
    until [[ $(ip link show "link$1"; far ip link show "link$1") == *'state UP'*'state UP'* ]]; do
        sleep 0.05
    done
}
far ip link set lo up
link 0"#;

/// `rail HOST [IP]` gives a host a second adapter, and prints the number that controls it.
const ON_THE_STAND_IN: &str = r#"
export ON_FAR='standin 1 run'
rsmlx() { standin 0 run rsmlx "$@"; }
rail() {
    local number
    number=$(standin "$1" add-adapter rail1 net1)
    [[ -z ${2:-} ]] || standin "$number" add-address "$2"
    standin "$number" up
    echo "$number"
}"#;

fn with_prelude(shell: impl FnOnce(&str) -> Job, commands: &str) -> Job {
    // libfabric 2.1 has fewer providers than the system's, and so loads sooner.
    as_a_user_of(shell, &format!("{HIDE_ADAPTERS}{PRELUDE}\n{commands}"))
        .env("LD_LIBRARY_PATH", installed("fabtests").join("lib"))
}

pub fn on_ethernet(commands: &str) -> Job {
    with_prelude(Job::shell, commands)
}

pub fn on_the_stand_in(profile: Profile, commands: &str) -> Job {
    let shell = |script: &str| Cluster::new(profile, 2).shell(script);
    with_prelude(shell, &format!("{ON_THE_STAND_IN}\n{commands}"))
}
