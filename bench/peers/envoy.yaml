static_resources:
  listeners:
    - address: { socket_address: { address: 0.0.0.0, port_value: 443 } }
      transparent: true
      tcp_backlog_size: 4096
      listener_filters:
        - name: original_dst
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.listener.original_dst.v3.OriginalDst
        - name: tls_inspector
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector
      filter_chains:
        - filter_chain_match: { server_names: [origin.example.test] }
          filters:
            - name: tcp_proxy
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
                stat_prefix: egress
                cluster: original
                access_log:
                  - name: file
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
                      path: "@LOGS@/access.log"
                      log_format:
                        text_format_source:
                          inline_string: >
                            %START_TIME% %DOWNSTREAM_REMOTE_ADDRESS% %REQUESTED_SERVER_NAME% %UPSTREAM_HOST%
                            %BYTES_RECEIVED% %BYTES_SENT% %DURATION%
  clusters:
    # Where the client aimed. Unlike Outgate, it does not check that this is the name's address.
    - name: original
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      connect_timeout: 30s
      cleanup_interval: 3600s
      circuit_breakers:
        thresholds: [{ max_connections: 20000, max_pending_requests: 20000 }]
stats_config:
  stats_matcher: { reject_all: true }
