"""What the distributions of headwise share. It is no public interface, so they pin the minor version of core."""
