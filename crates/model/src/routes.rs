//! Route names.

macro_rules! routes {
        ($($name:ident = $path:literal,)*) => {
            $(pub const $name: &str = $path;)*
            pub const ALL: &[&str] = &[$($name),*];
        };
    }

routes! {
    LIVEZ = "/livez",
    READYZ = "/readyz",
    STARTUPZ = "/startupz",
    HEALTHZ = "/healthz",
    GRPC_CHECK = "/grpc.health.v1.Health/Check",
    PING = "/ping",
    METRICS = "/metrics",
    POSTSTART = "/poststart",
    HOOK_FAILED = "/poststart/failed",
    PRESTOP = "/prestop",
    PAUSE = "/pause",
    DRAIN = "/drain",
    RESUME = "/resume",
    STATUS = "/status",
    EXEC_BEGIN = "/exec/begin",
    EXEC_END = "/exec/end",
    RESIDENT = "/resident",
    RESIDENT_RESULT = "/resident/result",
}
