"""A mock OAuth token endpoint that issues short-lived signed tokens to one client."""

import base64
import contextlib
import http.server
import json
import threading
import time
from urllib.parse import parse_qs

TOKEN_LIFETIME_SECONDS = 6


class _TokenHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        status, body = self.server.build_response(self.headers["Authorization"], form)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class MockTokenIssuer(http.server.ThreadingHTTPServer):
    """Accepts the credentials `client_id` and `client_secret`, and writes its signing key set to `jwks_path`."""

    def __init__(self, client_id, client_secret, jwks_path):
        from joserfc.jwk import RSAKey

        super().__init__(("127.0.0.1", 0), _TokenHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        self.jwks_url = jwks_path.as_uri()
        self.last_token_expiry = 0
        self.last_requested_scope = None
        self._client_id = client_id
        self._expected_authorization = f"Basic {base64.b64encode(f'{client_id}:{client_secret}'.encode()).decode()}"
        self._key = RSAKey.generate_key(2048, {"kid": "one"})
        self._is_unavailable = False
        jwks_path.write_text(json.dumps({"keys": [self._key.as_dict()]}))
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def build_response(self, authorization, form):
        """Return the status and the JSON body for a token request with the header `authorization` and `form`."""
        from joserfc import jwt

        if self._is_unavailable:
            return 503, {}
        if authorization != self._expected_authorization or form["grant_type"] != ["client_credentials"]:
            return 401, {"error": "invalid_client"}
        (self.last_requested_scope,) = form.get("scope", [None])
        self.last_token_expiry = int(time.time()) + TOKEN_LIFETIME_SECONDS + 1
        claims = {
            "iss": self.url,
            "aud": "kafka",
            "sub": self._client_id,
            "iat": int(time.time()),
            "exp": self.last_token_expiry,
        }
        token = jwt.encode({"alg": "RS256", "kid": "one"}, claims, self._key)
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": TOKEN_LIFETIME_SECONDS}

    @contextlib.contextmanager
    def simulate_outage(self):
        """Respond with HTTP 503 inside the context."""
        self._is_unavailable = True
        try:
            yield
        finally:
            self._is_unavailable = False

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
