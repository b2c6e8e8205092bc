import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Accepts the tokens that AWS's signer makes for one fake access key in one region. */
public class IamTokenCheck implements AuthenticateCallbackHandler {
    record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback validation) {
                String url = new String(Base64.getUrlDecoder().decode(validation.tokenValue()));
                if (url.startsWith("https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect")
                        && url.contains("X-Amz-Credential=MADEUPKEY%2F")) {
                    long expiryMs = System.currentTimeMillis() + 900_000;
                    validation.token(new Token(validation.tokenValue(), Set.of(), expiryMs, "worker", null));
                } else {
                    validation.error("invalid_token", null, null);
                }
            }
        }
    }

    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}
}
