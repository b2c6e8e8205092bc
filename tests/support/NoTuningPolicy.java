import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Rejects every config of a new topic except cleanup.policy, as managed clusters reject some. */
public class NoTuningPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        for (String name : request.configs().keySet()) {
            if (!name.equals("cleanup.policy") && !request.topic().startsWith("__")) {
                throw new PolicyViolationException(name + " cannot be set");
            }
        }
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
